# A boot sector that enters 64-bit mode, turns AVX-512 on and calls the program at 1 MiB.
  .code16
  cli
  xor %ax, %ax
  mov %ax, %ds
  movl $0x2003, 0x1000    # page tables that map the first 16 MiB to themselves
  movl $0x3003, 0x2000
  .irp page, 0, 1, 2, 3, 4, 5, 6, 7
  movl $(\page << 21 | 0x83), 0x3000 + 8 * \page
  .endr
  mov $0x1000, %eax
  mov %eax, %cr3
  mov $0x40620, %eax      # PAE, SSE and XSAVE
  mov %eax, %cr4
  mov $0xc0000080, %ecx   # long mode
  rdmsr
  or $0x100, %eax
  wrmsr
  lgdt descriptors
  mov $0x80000013, %eax   # paging and protection
  mov %eax, %cr0
  ljmp $8, $long_mode

  .code64
long_mode:
  xor %ecx, %ecx
  xor %edx, %edx
  mov $0xe7, %eax         # the state of SSE, AVX and AVX-512
  xsetbv
  mov $0x1000000, %esp
  mov $0x100000, %eax
  call *%rax
  ud2                     # a triple fault, which ends the emulator

  .balign 8
descriptors:              # the unused first one holds the table's own limit and address
  .word 15
  .long descriptors
  .word 0
  .quad 0x00209a0000000000
  .org 510
  .word 0xaa55

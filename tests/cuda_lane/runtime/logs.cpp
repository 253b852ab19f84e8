// The driver's log of errors, to which torch subscribes when an allocation fails. It stays empty.
// Older CUDA headers lack these functions, so this file includes none.

extern "C" {

int cuLogsRegisterCallback(void* callback, void*, void** handle) {
  if (handle != nullptr) *handle = callback;
  return 0;
}

int cuLogsUnregisterCallback(void*) { return 0; }

}  // extern "C"

// Which work on the cards is certain to precede which.
//
// Note [Vector clocks]
// Each stream, and the host, is a timeline that numbers its accesses 1, 2, 3 and so on. Each also
// has a clock, which says for every timeline how many of its accesses are certain to be over when
// this one's next begins. An event is a copy of a clock, and waiting for it raises the waiter's
// clock to it. Two accesses race if they overlap, one of them writes, and the clock of the later
// has not reached the number of the earlier. So a race is found whether or not it would have
// bitten.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace stand_in {

// A place on one timeline.
struct Mark {
  size_t timeline;
  uint64_t number;
};

class Clock {
 public:
  [[nodiscard]] bool has_reached(Mark mark) const {
    return mark.timeline < numbers_.size() && numbers_[mark.timeline] >= mark.number;
  }

  Mark advance(size_t timeline) {
    numbers_.resize(std::max(numbers_.size(), timeline + 1));
    return {timeline, ++numbers_[timeline]};
  }

  void wait_for(const Clock& other) {
    numbers_.resize(std::max(numbers_.size(), other.numbers_.size()));
    for (size_t timeline = 0; timeline < other.numbers_.size(); ++timeline) {
      numbers_[timeline] = std::max(numbers_[timeline], other.numbers_[timeline]);
    }
  }

 private:
  std::vector<uint64_t> numbers_;
};

}  // namespace stand_in

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace paramd::server {

// A set of slots, a bit for each. Not thread-safe.
class SlotSet {
 public:
  SlotSet() = default;
  // It can hold the slots below `end`, and starts with all or none of them.
  SlotSet(int64_t end, bool is_full)
      : words_((end + 63) / 64, is_full ? ~uint64_t{0} : 0), size_(is_full ? end : 0) {
    if (end % 64 != 0) words_.back() &= BitOf(end) - 1;
  }

  int64_t size() const { return size_; }
  bool Has(uint32_t slot) const {
    return slot / 64 < words_.size() && (words_[slot / 64] & BitOf(slot)) != 0;
  }
  void Insert(uint32_t slot) {
    size_ += Has(slot) ? 0 : 1;
    words_[slot / 64] |= BitOf(slot);
    first_word_ = std::min<size_t>(first_word_, slot / 64);
  }
  // Returns whether it was there.
  bool Erase(uint32_t slot) {
    if (!Has(slot)) return false;
    words_[slot / 64] &= ~BitOf(slot);
    --size_;
    return true;
  }
  // Removes the lowest. There must be one.
  uint32_t TakeFirst() {
    while (words_[first_word_] == 0) ++first_word_;
    const uint32_t slot = first_word_ * 64 + std::countr_zero(words_[first_word_]);
    Erase(slot);
    return slot;
  }

 private:
  static uint64_t BitOf(uint64_t slot) { return uint64_t{1} << slot % 64; }

  std::vector<uint64_t> words_;
  int64_t size_ = 0;
  // Those before it are empty.
  size_t first_word_ = 0;
};

}  // namespace paramd::server

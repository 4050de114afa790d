// A shape or a set of strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace tinyflux {

inline constexpr int kMaxDims = 64;  // NumPy's limit

// A vector of integers that stays off the heap for the ranks that nearly every tensor has.
class Dims {
 public:
  Dims() = default;
  explicit Dims(int count, int64_t value = 0) {
    for (int i = 0; i < count; ++i) push_back(value);
  }
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const int64_t* first, const int64_t* last) { append(first, last); }
  Dims(const Dims& other) : Dims(other.begin(), other.end()) {}
  Dims& operator=(const Dims& other) {
    if (this != &other) {
      size_ = 0;
      append(other.begin(), other.end());
    }
    return *this;
  }
  ~Dims() {
    if (data_ != inline_) delete[] data_;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t* begin() { return data_; }
  int64_t* end() { return data_ + size_; }
  const int64_t* begin() const { return data_; }
  const int64_t* end() const { return data_ + size_; }
  int64_t& operator[](int i) { return data_[i]; }
  int64_t operator[](int i) const { return data_[i]; }
  int64_t& back() { return data_[size_ - 1]; }
  int64_t back() const { return data_[size_ - 1]; }

  void push_back(int64_t value) {
    if (size_ == capacity_) grow();
    data_[size_++] = value;
  }
  void pop_back() { --size_; }

  int64_t product() const {
    int64_t result = 1;
    for (int64_t value : *this) result *= value;
    return result;
  }

  bool operator==(const Dims& other) const {
    if (size_ != other.size_) return false;
    for (int i = 0; i < size_; ++i) {
      if (data_[i] != other.data_[i]) return false;
    }
    return true;
  }

  // As Python prints the tuple.
  std::string str() const {
    std::string text = "(";
    for (int i = 0; i < size_; ++i) text += (i ? ", " : "") + std::to_string(data_[i]);
    return text + (size_ == 1 ? ",)" : ")");
  }

 private:
  static constexpr int kInline = 6;

  void append(const int64_t* first, const int64_t* last) {
    for (; first != last; ++first) push_back(*first);
  }
  [[gnu::noinline]] void grow() {
    int64_t* larger = new int64_t[capacity_ *= 4];
    std::copy(begin(), end(), larger);
    if (data_ != inline_) delete[] data_;
    data_ = larger;
  }

  int64_t* data_ = inline_;
  int size_ = 0;
  int capacity_ = kInline;
  int64_t inline_[kInline];
};

}  // namespace tinyflux

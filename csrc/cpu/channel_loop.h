// Passes over a dense array in memory order, with constants and sums per channel.
#pragma once

#include <numeric>

#include "cpu/sweep.h"

namespace tinyflux::cpu {

// The array is (outer, channels, inner) in memory, and is cut into rows in one of two ways.
//
// When `inner` is long, a row is one channel's plane and a constant is broadcast. Otherwise a row
// is several pixels end to end, and each constant comes from a *table* that repeats the channels to
// match. Vectors are then full however few the channels are, with no shuffles.
template <class T>
class ChannelLoop {
 public:
  ChannelLoop(int64_t outer, int64_t channels, int64_t inner, int threads)
      : size_(outer * channels * inner), channels_(channels), inner_(inner), planar_(inner >= 8) {
    // Rows are long enough that a sum's store has landed before the next row loads it.
    int64_t pixel = channels * inner, aligned = std::lcm<int64_t>(pixel, kLanes<T>);
    length_ = planar_ ? inner : std::min(round_up(128, aligned <= 512 ? aligned : pixel), size_);
    width_ = planar_ ? channels : round_up(length_, kLanes<T>);
    rows_ = Partition(ceil_div(size_, length_), 2 * length_, threads);
  }

  int64_t table_size() const { return round_up(width_, 64 / sizeof(T)); }
  // The room that `sum` needs, in doubles and in T.
  int64_t totals_size() const { return rows_.chunks() * 2 * table_size(); }
  int64_t recent_size() const { return rows_.workers() * 2 * table_size(); }

  // Makes a table out of its first `channels` entries.
  [[gnu::noinline]] void spread(T* table) const {
    if (planar_) return;
    int64_t filled = channels_ * inner_;
    if (inner_ > 1) {
      for (int64_t c = channels_; c--;) std::fill_n(table + c * inner_, inner_, T(table[c]));
    }
    for (; filled < length_; filled *= 2) {
      std::copy_n(table, std::min(filled, length_ - filled), table + filled);
    }
  }

  // Calls `body(row, at, constant)` for every vector. `row` is the offset of its row in the array,
  // and `constant(table)` gives each lane the entry of its channel.
  template <class Body>
  void map(Body body) const {
    rows_.run([&](int64_t begin, int64_t end, int) {
      if (planar_) {
        for (int64_t r = begin, c = begin % channels_; r < end; ++r, c = next_channel(c)) {
          sweep<T>(length_, on_plane(body, r, c));
        }
      } else {
        for (int64_t r = begin; r < end; ++r) sweep<T>(length_of(r), on_pixels(body, r));
      }
    });
  }

  // Sums the `SumPair` that `term`, called like `map`'s body, gives. Channel c's sums are left in
  // `totals[c]` and `totals[table_size() + c]`.
  template <class Term>
  void sum(double* totals, T* recent, Term term) const {
    const int64_t second = table_size();
    rows_.run([&](int64_t begin, int64_t end, int worker) {
      double* own = totals + rows_.chunk_of(begin) * 2 * second;
      std::fill_n(own, 2 * second, 0);
      if (planar_) {
        for (int64_t r = begin, c = begin % channels_; r < end; ++r, c = next_channel(c)) {
          SumPair<T> sums = sum_over<T>(length_, on_plane(term, r, c));
          own[c] += sum_lanes(sums.first);
          own[second + c] += sum_lanes(sums.second);
        }
        return;
      }
      T* partial = recent + worker * 2 * second;
      std::fill_n(partial, 2 * second, 0);
      for (int64_t r = begin; r < end; ++r) {
        sweep<T>(length_of(r), [=, term_at = on_pixels(term, r)](auto at) {
          SumPair<T> sums = term_at(at);
          Position<T, true> whole{at.offset};
          whole.store(partial, at.inside(sums.first), true);
          whole.store(partial + second, at.inside(sums.second), true);
        });
        if ((r + 1) % kRowsPerFlush == 0 || r + 1 == end) flush(partial, own, 2 * second);
      }
    });
    for (int64_t chunk = 1; chunk < rows_.chunks(); ++chunk) {
      for (int64_t i = 0; i < 2 * second; ++i) totals[i] += totals[chunk * 2 * second + i];
    }
    if (planar_) return;
    gather(totals);
    gather(totals + second);
  }

 private:
  int64_t next_channel(int64_t c) const { return c + 1 == channels_ ? 0 : c + 1; }
  int64_t length_of(int64_t r) const { return std::min(length_, size_ - r * length_); }

  template <class Body>
  auto on_plane(Body body, int64_t r, int64_t c) const {
    return [=, row = r * length_](auto at) {
      return body(row, at, [=](const T* table) { return splat(table[c]); });
    };
  }
  template <class Body>
  auto on_pixels(Body body, int64_t r) const {
    return [=, row = r * length_](auto at) {
      return body(row, at, [=](const T* table) { return at.load(table); });
    };
  }

  // The transpose of `spread`.
  [[gnu::noinline]] void gather(double* sums) const {
    const int64_t pixel = channels_ * inner_;
    for (int64_t start = pixel; start < length_; start += pixel) {
      for (int64_t i = 0; i < pixel; ++i) sums[i] += sums[start + i];
    }
    for (int64_t c = 0; inner_ > 1 && c < channels_; ++c) {
      sums[c] = std::accumulate(sums + c * inner_, sums + (c + 1) * inner_, 0.0);
    }
  }

  int64_t size_, channels_, inner_;
  bool planar_;
  int64_t length_, width_;
  Partition rows_;
};

}  // namespace tinyflux::cpu

// What both passes of a recurrent layer share: sizes, threads, and products with the weight.
#pragma once

#include "core/errors.h"
#include "cpu/gemm/dots.h"
#include "cpu/lookahead.h"
#include "cpu/math.h"
#include "cpu/sweep.h"

namespace tinyflux::cpu::recurrent {

enum class Cell { Tanh, Relu, Lstm, Gru, GruV3 };

// A range of sequences, hidden units or gates.
struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Each step alternates between a product and elementwise work. Threads take whole sequences and
// never meet, unless the weight is too large for one cache or the batch too small to share; then
// they take units, each keeping its part of the weight, and meet after every phase.
template <class T>
class Steps : public Plan {
 protected:
  // A forward product is h @ weight', and a backward one d @ weight; either way gate by gate.
  TINYFLUX_PLANNING Steps(const Request& request, const Operand& y, bool forward)
      : cell_(Cell(request.integer("cell"))),
        batch_(y.shape[0]),
        steps_(y.shape[1]),
        units_(y.shape[2]),
        gates_(cell_ == Cell::Lstm  ? 4
               : cell_ >= Cell::Gru ? 3
                                    : 1),
        // The extra line keeps the rows of a tile out of each other's cache sets.
        stride_(round_up(units_, 64 / sizeof(T)) | 64 / sizeof(T)),
        reverse_(request.integer("reverse")),
        forward_(forward),
        packs_(batch_ * steps_ > 8),
        panels_(ceil_div(units_, kPanel<T>)),
        threads_(request.threads) {
    const int64_t weights = gates_ * units_ * units_;
    const bool large = weights * int64_t(sizeof(T)) > kCacheBytes * 3 / 4;
    const bool narrow = batch_ < 2 * threads_ && batch_ * weights >= 1 << 17;
    by_units_ = (large && batch_ < kMostRows * threads_) || narrow;
    const int64_t worthwhile =
        std::clamp<int64_t>(batch_ * steps_ * (weights + 2048) >> 19, 1, threads_);
    const int64_t chunks =
        round_up(ceil_div(batch_, large ? 2 * kMostRows : kMostRows), worthwhile);
    chunks_ = by_units_ && panels_ > 1 ? 1 : std::min(chunks, batch_);
    workers_ = worthwhile;
    variant = by_units_ ? "by units" : "by sequences";
    packed_ = reserve<T>(packs_ ? gates_ * packed_size<T>(units_, units_) : 0);
  }

  // Rows of `stride_` elements: `per_sequence` of them for each sequence.
  size_t reserve_rows(int64_t per_sequence) { return reserve<T>(batch_ * per_sequence * stride_); }

  // The time of the pass's `step`th step.
  int64_t time(int64_t step) const { return reverse_ == forward_ ? steps_ - 1 - step : step; }

  void check(const int64_t* lengths) const {
    for (int64_t n = 0; lengths && n < batch_; ++n) {
      if (lengths[n] >= 0 && lengths[n] <= steps_) continue;
      throw length_error(lengths[n], n, steps_);
    }
  }

  int64_t longest(const int64_t* lengths, Range rows) const {
    return lengths ? *std::max_element(lengths + rows.begin, lengths + rows.end) : steps_;
  }

  // Copies (N, H) values into rows of `stride_`, or zeroes those if there are none.
  void load_state(const T* from, T* to, Range rows) const {
    for (int64_t n = rows.begin; n < rows.end; ++n) {
      from ? copy_row(from + n * units_, units_, to + n * stride_)
           : zero_row(to + n * stride_, units_);
    }
  }

  void store_state(const T* from, T* to, Range rows) const {
    for (int64_t n = rows.begin; to && n < rows.end; ++n) {
      copy_row(from + n * stride_, units_, to + n * units_);
    }
  }

  // Packs the weight, then calls `body(rows)` for each chunk of the batch.
  template <class Body>
  void for_sequences(const Launch& launch, const T* weight, Body body) const {
    parallel_for(packs_ ? panels_ * gates_ : 0, workers_, [&](int64_t task, int) {
      const int64_t gate = task % gates_, unit = task / gates_ * kPanel<T>;
      pack_panels(units_, std::min<int64_t>(kPanel<T>, units_ - unit),
                  gate_matrix(weight, gate).from(0, unit), panel(launch, gate, unit));
    });
    parallel_for(chunks_, workers_, [&](int64_t chunk, int) {
      body(Range{batch_ * chunk / chunks_, batch_ * (chunk + 1) / chunks_});
    });
  }

  // One phase of a step: calls `body(units)` over ranges that cover the units.
  template <class Body>
  void for_units(Body body) const {
    if (!by_units_ || chunks_ > 1) return body(Range{0, units_});
    const int64_t parts = std::min<int64_t>(panels_, workers_);
    parallel_for(parts, workers_, [&](int64_t i, int) {
      body(Range{panels_ * i / parts * kPanel<T>,
                 std::min(units_, panels_ * (i + 1) / parts * kPanel<T>)});
    });
  }

  // For each gate, `c + gate * c_step` gets `a + gate * a_step` times that gate's matrix, plus the
  // addend likewise. Meanwhile `ahead` is prefetched, which is what the next phase will touch.
  struct Product {
    const T* a;
    int64_t a_stride, a_step;
    T* c;
    int64_t c_stride, c_step;
    const T* addend;
    int64_t addend_stride, addend_step;
  };

  void multiply(const Launch& launch, const T* weight, const Product& p, Range rows, Range gates,
                Range units, int64_t t, Lookahead& ahead) const {
    const int most = tile_rows_for<T>(units.size());
    const int64_t panels = ceil_div(units.size(), kPanel<T>);
    ahead.spread_over(panels * gates.size() * ceil_div(rows.size(), most));
    for (int64_t i = 0; i < panels; ++i) {
      // Going to and fro, each step starts with the part of the weight that is still in the cache.
      const int64_t unit = units.begin + (t % 2 ? panels - 1 - i : i) * kPanel<T>;
      const int64_t width = std::min<int64_t>(kPanel<T>, units.end - unit);
      for (int64_t gate = gates.begin; gate < gates.end; ++gate) {
        const Matrix<T> b = gate_matrix(weight, gate).from(0, unit);
        const Epilogue<T> epilogue{p.addend ? p.addend + gate * p.addend_step : nullptr,
                                   p.addend_stride};
        const Matrix<T> a{p.a + rows.begin * p.a_stride + gate * p.a_step, p.a_stride};
        T* c = p.c + rows.begin * p.c_stride + gate * p.c_step + unit;
        if (packs_) {
          packed_gemm(rows.size(), width, units_, a, panel(launch, gate, unit), c, p.c_stride,
                      epilogue.from(rows.begin, unit), &ahead);
        } else if (forward_) {
          dot_gemm(rows.size(), width, units_, a.data, a.row_stride, b.data, units_, c, p.c_stride,
                   epilogue.from(rows.begin, unit));
        } else {
          small_gemm(rows.size(), width, units_, a, b.data, units_, c, p.c_stride,
                     epilogue.from(rows.begin, unit), &ahead);
        }
      }
    }
  }

  // Adds one step's part of an (N, T, `per_unit` H) array.
  void look_at(Lookahead& ahead, const T* array, int64_t per_unit, Range rows, int64_t t) const {
    if (!array || by_units_ || t < 0 || t >= steps_) return;
    const int64_t width = per_unit * units_;
    ahead.add(array + (rows.begin * steps_ + t) * width, rows.size(), steps_ * width, width);
  }

  const Cell cell_;
  const int64_t batch_, steps_, units_, gates_, stride_;
  const bool reverse_;

 private:
  static constexpr int64_t kMostRows = 24;

  Matrix<T> gate_matrix(const T* weight, int64_t gate) const {
    const Matrix<T> matrix{weight + gate * units_ * units_, units_};
    return forward_ ? matrix.transposed() : matrix;
  }

  T* panel(const Launch& launch, int64_t gate, int64_t unit) const {
    return scratch<T>(launch, packed_) + gate * packed_size<T>(units_, units_) + unit * units_;
  }

  const bool forward_, packs_;
  const int64_t panels_;
  const int threads_;
  bool by_units_;
  int64_t chunks_;
  int workers_;
  size_t packed_;
};

}  // namespace tinyflux::cpu::recurrent

// The backward pass of attention, which finds each tile's weights again from the saved statistics.
//
// Vectors run along the keys, and a tile has a row for each query. A block of keys keeps its own
// gradients in the cache while every query passes by, and four of the five products fill their
// vectors however small the heads are.
#include "cpu/attention/scores.h"
#include "cpu/sweep.h"

namespace tinyflux::cpu::attention {
namespace {

enum { kDq, kDk, kDv, kDbias, kDout = kBackwardInputs + kInputs, kOut, kStats };

template <class T>
class Backward final : public AttentionPlan<T> {
  TINYFLUX_ATTENTION_MEMBERS;
  using V = Vec<T>;
  static constexpr int64_t kLine = kWidth<T>, kMostQueries = 64;

 public:
  explicit Backward(const Request& request)
      : Base(request, kBackwardInputs),
        dq_(request, kDq),
        dk_(request, kDk),
        dv_(request, kDv),
        dbias_(request, kDbias),
        dout_(request, kDout),
        out_(request, kOut),
        rows_(group_size_ * queries_),
        width_(causal_ && keys_ <= 4 * kLine ? kLine / 2 : kLine),
        dbias_size_(request[kDbias].present() ? request[kDbias].size() : 0) {
    const int64_t units = batch_ * groups_, threads = request.threads,
                  cost = 2 * this->group_cost();
    // Too few heads to go round share out their keys, and each part has its own sum for dq.
    if (!dbias_size_ && units % threads && units < 2 * threads && cost > 1 << 18) {
      parts_ = std::clamp<int64_t>(ceil_div(keys_, width_), 1, ceil_div(2 * threads, units));
    }
    tasks_ = Partition(units * parts_, cost / parts_, threads);
    // Where heads share a bias, each chunk has its own sum for dbias, so chunks are kept few.
    if (dbias_size_ &&
        ((batch_ > 1 && !dbias_.strides[0]) || (groups_ > 1 && !dbias_.strides[1]))) {
      sharers_ = tasks_.workers();
    }

    const int64_t tile = kMostQueries * kLine;
    int64_t sizes[] = {rows_ * depth_,
                       rows_ * value_depth_,
                       rows_,
                       rows_ * depth_,
                       kLine * depth_,
                       kLine * depth_,
                       kLine * value_depth_,
                       kLine * depth_,
                       kLine * value_depth_,
                       tile,
                       tile,
                       this->has_addends() || drops_ ? tile : 0};
    for (int i = 0; i < kBuffers; ++i) starts_[i] = this->template reserve<T>(sizes[i]);
    worker_bytes_ = this->workspace;
    this->workspace *= tasks_.workers();
    partial_ = this->template reserve<T>(parts_ > 1 ? units * parts_ * rows_ * depth_
                                                    : (sharers_ - 1) * dbias_size_);
  }

  void run(const Launch& launch) const override {
    T *dbias = launch.get<T>(kDbias), *partial = Base::template scratch<T>(launch, partial_);
    const int64_t units = batch_ * groups_;
    zero_row(dbias, dbias_size_);
    if (sharers_ > 1) {
      parallel_for(sharers_, sharers_, [&](int64_t chunk, int worker) {
        T* own = chunk ? partial + (chunk - 1) * dbias_size_ : dbias;
        if (chunk) zero_row(own, dbias_size_);
        work(launch, units * chunk / sharers_, units * (chunk + 1) / sharers_, worker, own);
      });
      for (int64_t chunk = 1; chunk < sharers_; ++chunk) {
        add_row(dbias, partial + (chunk - 1) * dbias_size_, dbias_size_);
      }
      return;
    }
    tasks_.run(
        [&](int64_t begin, int64_t end, int worker) { work(launch, begin, end, worker, dbias); });
    if (parts_ == 1) return;
    parallel_for(units, tasks_.workers(), [&](int64_t unit, int) {
      const int64_t size = rows_ * depth_;
      T* sums = partial + unit * parts_ * size;
      for (int64_t part = 1; part < parts_; ++part) add_row(sums, sums + part * size, size);
      write_dq(launch, unit / groups_, unit % groups_, sums);
    });
  }

 private:
  enum {
    // For every query of the group:
    kQueries,  // scaled
    kDouts,    // over the sum of the row's weights, which then need no normalising
    kDeltas,   // the product of that with the output
    kDqs,
    // For a block of keys; all but the first are transposed:
    kKeys,
    kKeysAcross,
    kValuesAcross,
    kDks,
    kDvs,
    // For a tile:
    kWeights,
    kSlopes,
    kSide,
    kBuffers
  };
  using Buffers = T* [kBuffers];

  static void add_row(T* to, const T* from, int64_t count) {
    sweep<T>(count, [=](auto at) { at.store(to, at.load(from), true); });
  }

  void work(const Launch& launch, int64_t begin, int64_t end, int worker, T* dbias) const {
    Buffers buffers;
    for (int i = 0; i < kBuffers; ++i) {
      buffers[i] = Base::template scratch<T>(launch, worker * worker_bytes_ + starts_[i]);
    }
    for (int64_t task = begin; task < end; ++task) {
      const int64_t n = task / parts_ / groups_, g = task / parts_ % groups_;
      if (task == begin || task % parts_ == 0) pack_queries(launch, buffers, n, g);
      if (parts_ > 1) {
        buffers[kDqs] = Base::template scratch<T>(launch, partial_) + task * rows_ * depth_;
      }
      zero_row(buffers[kDqs], rows_ * depth_);
      for (int64_t key = task % parts_ * width_; key < keys_; key += parts_ * width_) {
        visit_keys(launch, buffers, n, g, key, dbias);
      }
      if (parts_ == 1) write_dq(launch, n, g, buffers[kDqs]);
    }
  }

  const T* stats(const Launch& launch, int64_t n, int64_t h, int64_t query) const {
    return launch.get<T>(kStats) + 2 * ((n * heads_ + h) * queries_ + query);
  }

  void pack_queries(const Launch& launch, const Buffers& buffers, int64_t n, int64_t g) const {
    const T scale = this->scale(launch);
    const int64_t depth = depth_, value_depth = value_depth_, queries = queries_;
    T *packed_q = buffers[kQueries], *packed_dout = buffers[kDouts], *deltas = buffers[kDeltas];
    for (int64_t h = g * group_size_; h < (g + 1) * group_size_; ++h) {
      const T *q = q_.at(launch, n, h), *out = out_.at(launch, n, h),
              *dout = dout_.at(launch, n, h);
      const T* row_stats = stats(launch, n, h, 0);
      for (int64_t i = 0; i < queries; ++i) {
        const T inverse = row_stats[2 * i + 1];
        V delta{};
        // A row that sees nothing passes nothing on, not even NaN.
        sweep<T>(depth,
                 [=](auto at) { at.store(packed_q, inverse == 0 ? V{} : at.load(q) * scale); });
        sweep<T>(value_depth, [=, &delta](auto at) {
          const V scaled = inverse == 0 ? V{} : at.load(dout) * inverse;
          at.store(packed_dout, scaled);
          delta += scaled * at.load(out);
        });
        *deltas++ = sum_lanes(delta);
        q += q_.strides[2], out += out_.strides[2], dout += dout_.strides[2];
        packed_q += depth, packed_dout += value_depth;
      }
    }
  }

  void write_dq(const Launch& launch, int64_t n, int64_t g, const T* sums) const {
    for (int64_t h = 0; h < group_size_; ++h) {
      copy_matrix<T>(queries_, depth_, {sums + h * queries_ * depth_, depth_},
                     dq_.at(launch, n, g * group_size_ + h), dq_.strides[2]);
    }
  }

  // Finishes dk and dv for the block of keys from `key` on, and adds its share to dq and dbias.
  void visit_keys(const Launch& launch, const Buffers& buffers, int64_t n, int64_t g, int64_t key,
                  T* dbias) const {
    const int64_t length = this->length(launch, n), all = std::min(width_, keys_ - key);
    const int64_t keys = std::clamp<int64_t>(length - key, 0, all);
    bool started = false;
    if (keys > 0) {
      copy_matrix(keys, depth_, k_.matrix(launch, n, g, key), buffers[kKeys], depth_);
      Base::pack_across({buffers[kKeys], depth_}, keys, depth_, 1, buffers[kKeysAcross]);
      Base::pack_across(v_.matrix(launch, n, g, key), keys, value_depth_, 1,
                        buffers[kValuesAcross]);
      const int64_t first = causal_ ? std::max<int64_t>(key + queries_ - length, 0) : 0;
      const int64_t step = even_blocks(queries_ - first, kMostQueries);
      for (int64_t h = g * group_size_; h < (g + 1) * group_size_; ++h) {
        for (int64_t query = first; query < queries_; query += step) {
          const Block block{n, h, query, std::min(step, queries_ - query), key, keys};
          started |= visit_tile(launch, buffers, block, length, started, dbias);
        }
      }
    }
    const int64_t done = started ? keys : 0;
    auto write = [&](const T* sums, const Heads<T>& to, int64_t depth) {
      copy_matrix<T>(done, depth, {sums, 1, kLine}, to.at(launch, n, g, key), to.strides[2]);
      for (int64_t j = done; j < all; ++j) zero_row(to.at(launch, n, g, key + j), depth);
    };
    write(buffers[kDks], dk_, depth_);
    write(buffers[kDvs], dv_, value_depth_);
  }

  // Gives false, having added nothing, if the tile is all hidden.
  bool visit_tile(const Launch& launch, const Buffers& buffers, const Block& block, int64_t length,
                  bool started, T* dbias) const {
    const int64_t row = block.h % group_size_ * queries_ + block.query, rows = block.queries;
    const int64_t width = round_up(block.keys, kLanes<T>);
    const Matrix<T> q{buffers[kQueries] + row * depth_, depth_};
    const Matrix<T> dout{buffers[kDouts] + row * value_depth_, value_depth_};
    T *weights = buffers[kWeights], *slopes = buffers[kSlopes], *side = buffers[kSide];

    const int64_t side_stride = this->addends_vary_by_query() ? kLine : 0;
    if (this->has_addends()) {
      Block filled = block;
      if (!side_stride) filled.queries = 1;
      if (!this->fill_addends(launch, filled, side, kLine)) return false;
    }
    small_gemm<T>(rows, width, depth_, q, buffers[kKeysAcross], kLine, weights, kLine);
    small_gemm<T>(rows, width, value_depth_, dout, buffers[kValuesAcross], kLine, slopes, kLine);
    if (this->has_addends()) {
      each_vector(rows, width, [=](int64_t i, int64_t j) {
        T* at = weights + i * kLine + j;
        store(at, biased(load(at), load(side + i * side_stride + j)));
      });
    }
    if (causal_) hide_future(weights, block, width, length);

    const T *row_stats = stats(launch, block.n, block.h, block.query),
            *deltas = buffers[kDeltas] + row;
    auto differentiate = [=](auto factor) {
      each_vector(rows, width, [=](int64_t i, int64_t j) {
        const int64_t at = i * kLine + j;
        const V weight = decay(load(weights + at) - row_stats[2 * i]);
        store(weights + at, weight * factor(at));
        store(slopes + at, weight * (load(slopes + at) * factor(at) - deltas[i]));
      });
    };
    if (drops_) {
      this->fill_dropout(launch, block, side, kLine);
      differentiate([=](int64_t at) { return load(side + at); });
    } else {
      differentiate([](int64_t) { return T(1); });
    }

    T *dvs = buffers[kDvs], *dks = buffers[kDks], *dqs = buffers[kDqs] + row * depth_;
    small_gemm<T>(value_depth_, width, rows, dout.transposed(), weights, kLine, dvs, kLine,
                  {started ? dvs : nullptr, kLine});
    small_gemm<T>(depth_, width, rows, q.transposed(), slopes, kLine, dks, kLine,
                  {started ? dks : nullptr, kLine});
    small_gemm<T>(rows, depth_, block.keys, {slopes, kLine}, buffers[kKeys], depth_, dqs, depth_,
                  {dqs, depth_, this->scale(launch)});
    if (dbias) add_to_dbias(slopes, block, dbias);
    return true;
  }

  template <class Body>
  TINYFLUX_INLINE static void each_vector(int64_t rows, int64_t width, Body body) {
    for (int64_t j = 0; j < width; j += kLanes<T>) {
      for (int64_t i = 0; i < rows; ++i) body(i, j);
    }
  }

  void hide_future(T* scores, const Block& block, int64_t width, int64_t length) const {
    for (int64_t i = 0; i < block.queries; ++i, scores += kLine) {
      const int64_t seen = this->reach(block.query + i, length) - block.key;
      if (seen >= block.keys) return;
      for (int64_t j = seen / kLanes<T> * kLanes<T>; j < width; j += kLanes<T>) {
        store(scores + j, iota<T>() < T(seen - j) ? load(scores + j) : splat(kHidden<T>));
      }
    }
  }

  void add_to_dbias(const T* slopes, const Block& block, T* dbias) const {
    for (int64_t i = 0; i < block.queries; ++i, slopes += kLine) {
      T* to = dbias + dbias_.offset(block.n, block.h, block.query + i);
      if (dbias_.strides[3]) {
        add_row(to + block.key, slopes, block.keys);
      } else {
        *to += std::accumulate(slopes, slopes + block.keys, T(0));
      }
    }
  }

  const Heads<T> dq_, dk_, dv_, dbias_, dout_, out_;
  const int64_t rows_, width_, dbias_size_;
  int64_t parts_ = 1;
  int sharers_ = 1;
  Partition tasks_;
  size_t starts_[kBuffers], worker_bytes_, partial_;
};

}  // namespace

PlanPtr plan_backward(const Request& request) {
  return plan_for_float<Backward>(request[kDq].dtype, request);
}

}  // namespace tinyflux::cpu::attention

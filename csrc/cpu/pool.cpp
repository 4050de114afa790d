// Max and mean pooling over one to three axes.
//
//   max_pool            y, argmax?, x
//   max_pool_backward   dx, dy, argmax
//   mean_pool           y, x
//   mean_pool_backward  dx, dy
//
// Arrays are (N, C, ...) and not empty, with adjacent channels. `argmax` lies in memory as y or dy
// does. Along an axis of length L with O outputs, output o covers
//
//   [o stride - pad, o stride - pad + window)   or, if adaptive,   [floor(o L / O), ceil((o + 1) L
//   / O))
//
// clipped to [0, L), which must leave something. A mean divides by the size before clipping. A
// maximum is NaN if any candidate is, and of equal candidates is the first in row-major order.
// `argmax` is the winner's distance from the clipped window's start, flattened row-major over the
// largest clipped window. It is int32, or uint8 if that window has at most 256 cells.
//
// Attributes:
//   window, stride, pad  one integer per axis, the padding being that before the start. All three
//                        are empty for adaptive pooling.
#include <array>

#include "cpu/sweep.h"

namespace tinyflux::cpu {
namespace {

struct Axis {
  struct Window {
    int64_t begin, end;
    double share;  // one over the size before clipping
  };
  std::vector<Window> windows{{0, 1, 1}};  // by output
  std::vector<Span> users{{0, 1}};         // by input: the outputs whose windows hold it
  int64_t widest = 1;
  int64_t input_stride = 0, output_stride = 0;

  Axis() = default;
  Axis(const Request& request, const Layout& x, const Layout& y, int axis)
      : windows(y.shape[axis + 2]),
        users(x.shape[axis + 2]),
        input_stride(x.strides[axis + 2]),
        output_stride(y.strides[axis + 2]) {
    const int64_t inputs = users.size(), outputs = windows.size();
    const auto &window = request.integers("window"), &stride = request.integers("stride");
    const auto& pad = request.integers("pad");
    for (int64_t o = 0; o < outputs; ++o) {
      int64_t begin = window.empty() ? o * inputs / outputs : o * stride[axis] - pad[axis];
      int64_t end = window.empty() ? ceil_div((o + 1) * inputs, outputs) : begin + window[axis];
      windows[o] = {std::max<int64_t>(begin, 0), std::min(end, inputs), 1.0 / (end - begin)};
      widest = std::max(widest, windows[o].end - windows[o].begin);
    }
    Span span;
    for (int64_t i = 0; i < inputs; ++i) {
      while (span.begin < outputs && windows[span.begin].end <= i) ++span.begin;
      while (span.end < outputs && windows[span.end].begin <= i) ++span.end;
      users[i] = span;
    }
  }
};

// Positions within a window, one per lane, kept in memory as `Index`.
template <class T>
using Places = Mask<Vec<T>>;

template <class Index, class T, bool kWhole>
TINYFLUX_INLINE void store_places(Index* to, Position<T, kWhole> at, Places<T> places) {
  to += at.offset;
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4 && sizeof(Index) == 1 && !kWhole) {
    return _mm512_mask_cvtepi32_storeu_epi8(to, (1u << at.count) - 1, (__m512i)places);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4 && sizeof(Index) == 1 && kWhole) {
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)places),
                                     _mm256_extracti128_si256((__m256i)places, 1));
    return _mm_storeu_si64(to, _mm_packus_epi16(words, words));
  }
#endif
  auto narrow = __builtin_convertvector(places, Vec<Index, kLanes<T>>);
  if constexpr (kWhole) {
    std::memcpy(to, &narrow, sizeof narrow);
  } else {
    for (int i = 0; i < kLanes<T> && i < at.count; ++i) to[i] = narrow[i];
  }
}

template <class Index, class T, bool kWhole>
TINYFLUX_INLINE Places<T> load_places(const Index* from, Position<T, kWhole> at) {
  from += at.offset;
#if defined(__AVX512F__)
  if constexpr (sizeof(Index) == 1) {
    __m128i bytes = kWhole && sizeof(T) == 4 ? _mm_loadu_epi8(from)
                                             : _mm_maskz_loadu_epi8((1u << at.count) - 1, from);
    return (Places<T>)(sizeof(T) == 4 ? _mm512_maskz_cvtepu8_epi32(-1, bytes)
                                      : _mm512_maskz_cvtepu8_epi64(-1, bytes));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4 && sizeof(Index) == 1 && kWhole) {
    return (Places<T>)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
  }
#endif
  Places<T> places{};
  for (int i = 0; i < kLanes<T> && i < at.count; ++i) places[i] = from[i];
  return places;
}

// Both passes gather: each writes its result once, a line of pixels at a time, with vectors along
// the channels. Missing leading axes have length 1.
class Pool : public Plan {
 protected:
  Pool(const Request& request, const Layout& x, const Layout& y, const Layout& written)
      : channels_(x.shape[1]), input_stride_(x.strides[0]), output_stride_(y.strides[0]) {
    const int missing = 5 - x.ndim();
    for (int axis = missing; axis < 3; ++axis) axes_[axis] = Axis(request, x, y, axis - missing);
    heights_ = missing < 2 ? written.shape[3 - missing] : 1;
    depths_ = missing < 1 ? written.shape[2] : 1;
    const int64_t lines = x.shape[0] * depths_ * heights_;
    const int64_t visits =
        y.size() / channels_ * axes_[0].widest * axes_[1].widest * axes_[2].widest;
    lines_ = Partition(lines, ceil_div(visits * round_up(channels_, 16), lines), request.threads);
  }

  // Calls `body(sample, depth, height)` for each line of the result.
  template <class Body>
  void for_each_line(Body body) const {
    lines_.run([&](int64_t begin, int64_t end, int) {
      int64_t n = begin / heights_ / depths_, d = begin / heights_ % depths_, h = begin % heights_;
      for (int64_t line = begin; line < end; ++line) {
        body(n, d, h);
        if (++h < heights_) continue;
        h = 0;
        if (++d == depths_) d = 0, ++n;
      }
    });
  }

  int64_t channels_, input_stride_, output_stride_, depths_, heights_;
  std::array<Axis, 3> axes_;
  Partition lines_;
};

// `Index` is the type of `argmax`, or void for a mean.
template <class T, class Index>
class Forward : public Pool {
  static constexpr bool kMax = !std::is_void_v<Index>;

 public:
  explicit Forward(const Request& request)
      : Pool(request, request.operands.back(), request[0], request[0]) {}

  void run(const Launch& launch) const override {
    for_each_line([&](int64_t n, int64_t d, int64_t h) { run_line(launch, n, d, h); });
  }

 private:
  void run_line(const Launch& launch, int64_t n, int64_t d, int64_t h) const {
    const auto& [depth, height, width] = axes_;
    const Axis::Window deep = depth.windows[d], high = height.windows[h];
    const int64_t depths = deep.end - deep.begin, heights = high.end - high.begin;
    const int64_t depth_step = depth.input_stride, height_step = height.input_stride;
    const int64_t step = width.input_stride, output_step = width.output_stride;
    const int64_t tallest = height.widest, widest = width.widest, channels = channels_;
    const T* x = launch.get<T>(kMax ? 2 : 1) + n * input_stride_ + deep.begin * depth_step +
                 high.begin * height_step;
    T* y = launch.get<T>(0);
    Index* argmax = kMax ? launch.get<Index>(1) : nullptr;
    int64_t out = n * output_stride_ + d * depth.output_stride + h * height.output_stride;

    for (const Axis::Window wide : width.windows) {
      const T* corner = x + wide.begin * step;
      const int64_t widths = wide.end - wide.begin;
      sweep<T>(channels, [=](auto at) {
        Vec<T> result = kMax ? at.load(corner) : Vec<T>{};
        Places<T> winner{};
        for (int64_t i = 0; i < depths; ++i) {
          for (int64_t j = 0; j < heights; ++j) {
            const T* cell = corner + i * depth_step + j * height_step;
            Places<T> place = Places<T>{} + Lane<Places<T>>((i * tallest + j) * widest);
            for (int64_t k = 0; k < widths; ++k, cell += step, place += 1) {
              Vec<T> value = at.load(cell);
              if constexpr (kMax) {
                auto wins = (value > result) | (value != value);
                result = wins ? value : result;
                winner = wins ? place : winner;
              } else {
                result += value;
              }
            }
          }
        }
        if constexpr (kMax) {
          at.store(y + out, result);
          if (argmax) store_places(argmax + out, at, winner);
        } else {
          at.store(y + out, result * T(deep.share * high.share * wide.share));
        }
      });
      out += output_step;
    }
  }
};

template <class T, class Index>
class Backward : public Pool {
  static constexpr bool kMax = !std::is_void_v<Index>;

 public:
  explicit Backward(const Request& request) : Pool(request, request[0], request[1], request[0]) {}

  void run(const Launch& launch) const override {
    for_each_line([&](int64_t n, int64_t d, int64_t h) {
      const auto& [depth, height, width] = axes_;
      T* dx =
          launch.get<T>(0) + n * input_stride_ + d * depth.input_stride + h * height.input_stride;
      // The line stays in the cache while each line of outputs that uses it adds its part.
      bool written = false;
      for (int64_t i = depth.users[d].begin; i < depth.users[d].end; ++i) {
        for (int64_t j = height.users[h].begin; j < height.users[h].end; ++j) {
          const Axis::Window deep = depth.windows[i], high = height.windows[j];
          const int64_t out =
              n * output_stride_ + i * depth.output_stride + j * height.output_stride;
          const int64_t place = ((d - deep.begin) * height.widest + h - high.begin) * width.widest;
          add_line(launch, dx, out, place, deep.share * high.share, std::exchange(written, true));
        }
      }
      for (size_t w = 0; !written && w < width.users.size(); ++w) {
        std::fill_n(dx + int64_t(w) * width.input_stride, channels_, 0);
      }
    });
  }

 private:
  void add_line(const Launch& launch, T* dx, int64_t out, int64_t first_place, double share,
                bool accumulate) const {
    const Axis& width = axes_[2];
    const Axis::Window* windows = width.windows.data();
    const int64_t step = width.input_stride, output_step = width.output_stride;
    const int64_t channels = channels_;
    const T* dy = launch.get<T>(1);
    const Index* argmax = kMax ? launch.get<Index>(2) : nullptr;
    for (int64_t w = 0; const Span users : width.users) {
      sweep<T>(channels, [=](auto at) {
        Vec<T> sum{};
        for (int64_t k = users.begin; k < users.end; ++k) {
          const int64_t source = out + k * output_step;
          if constexpr (kMax) {
            const Lane<Places<T>> place = first_place + w - windows[k].begin;
            sum = load_places(argmax + source, at) == place ? sum + at.load(dy + source) : sum;
          } else {
            sum += at.load(dy + source) * T(share * windows[k].share);
          }
        }
        at.store(dx + w * step, sum, accumulate);
      });
      ++w;
    }
  }
};

template <template <class, class> class Pass, class Index>
PlanPtr plan(const Request& request, const Layout& x, const Layout& y) {
  auto suits = [](const Layout& a) {
    return a.ndim() >= 3 && a.ndim() <= 5 && a.size() > 0 && (a.shape[1] == 1 || a.strides[1] == 1);
  };
  if (!suits(x) || !suits(y) || x.dtype != y.dtype) return nullptr;
  if (x.dtype == DType::Float32) return std::make_unique<Pass<float, Index>>(request);
  if (x.dtype == DType::Float64) return std::make_unique<Pass<double, Index>>(request);
  return nullptr;
}

template <template <class, class> class Pass>
PlanPtr plan_max(const Request& request, const Layout& x, const Layout& y, const Operand& argmax) {
  if (argmax.present() && !argmax.same_addressing(y)) return nullptr;
  if (!argmax.present() || argmax.dtype == DType::UInt8) return plan<Pass, uint8_t>(request, x, y);
  return argmax.dtype == DType::Int32 ? plan<Pass, int32_t>(request, x, y) : nullptr;
}

const Register max_pool("max_pool",
                        [](const Request& r) { return plan_max<Forward>(r, r[2], r[0], r[1]); });
const Register max_pool_backward("max_pool_backward", [](const Request& r) {
  return plan_max<Backward>(r, r[0], r[1], r[2]);
});
const Register mean_pool("mean_pool",
                         [](const Request& r) { return plan<Forward, void>(r, r[1], r[0]); });
const Register mean_pool_backward("mean_pool_backward", [](const Request& r) {
  return plan<Backward, void>(r, r[0], r[1]);
});

}  // namespace
}  // namespace tinyflux::cpu

// The commonest depthwise convolutions, in one pass over the image and with no copy.
//
// With so little arithmetic for each pixel, loads set the pace. So a row of the kernel slides over
// eight outputs at once, and each pixel is loaded once for all the windows that hold it.
#include <cmath>

#include "cpu/conv/plans.h"
#include "cpu/transpose.h"

namespace tinyflux::cpu {
namespace {

constexpr int kStripWidth = 8;
constexpr int kMostKernelRows = 49;

// Up to `kStripWidth` adjacent target pixels, and the rows of the kernel that fall inside the
// source.
template <class T>
struct Strip {
  struct Row {
    const T *pixels, *weights;
  } rows[kMostKernelRows];
  int row_count;
  int64_t channels, pixel_stride;
  int64_t first;    // the offset within a row of the first pixel under the strip
  unsigned inside;  // a bit for each of those pixels
  T* out;
  int64_t length;
  const T* bias;
  bool accumulates;
  T least;
};

template <class T, int Width, int Stride>
void slide(const Strip<T>& strip) {
  const int64_t channels = strip.channels;
  for (int64_t next = 0; next < channels; next += kLanes<T>) {
    const int64_t c = std::min(next, channels - kLanes<T>);  // The last vector overlaps.
    Vec<T> sums[kStripWidth];
    const Vec<T> bias = strip.bias ? load(strip.bias + c) : Vec<T>{};
    TINYFLUX_UNROLL for (Vec<T>& sum : sums) sum = bias;
    for (int r = 0; r < strip.row_count; ++r) {
      Vec<T> weights[Width];
      TINYFLUX_UNROLL for (int t = 0; t < Width; ++t) weights[t] =
          load(strip.rows[r].weights + t * channels + c);
      const T* from = strip.rows[r].pixels + strip.first + c;
      unsigned inside = strip.inside;
      conceal(inside);
      TINYFLUX_UNROLL for (int j = 0; j < (kStripWidth - 1) * Stride + Width; ++j) {
        if (inside >> j & 1) [[likely]] {
          const Vec<T> pixel = load(from);
          TINYFLUX_UNROLL for (int i = 0; i < kStripWidth; ++i) {
            if (int t = j - i * Stride; 0 <= t && t < Width) sums[i] += pixel * weights[t];
          }
        }
        conceal(from += strip.pixel_stride);
      }
    }
    T* to = strip.out + c;
    const Vec<T> least = splat(strip.least);
    TINYFLUX_UNROLL for (int i = 0; i < kStripWidth; ++i, to += channels) {
      if (i == strip.length) break;
      if (strip.accumulates) sums[i] += load(to);
      store(to, sums[i] < least ? least : sums[i]);
    }
  }
}

template <class T>
class SlidingPlan : public Plan {
 public:
  explicit SlidingPlan(const Convolution& conv)
      : conv_(conv),
        strips_(ceil_div(conv.target().size[3], kStripWidth)),
        partition_(volume(conv.target().size) / conv.target().size[3] * strips_,
                   kStripWidth * conv.groups * (2 + conv.taps / 8), conv.threads),
        weights_(reserve<T>(conv.weight_size())) {
    variant = "sliding";
    static constexpr decltype(slide_) kernels[][2] = {{slide<T, 3, 1>, slide<T, 3, 2>},
                                                      {slide<T, 5, 1>, slide<T, 5, 2>},
                                                      {slide<T, 7, 1>, slide<T, 7, 2>}};
    slide_ = kernels[conv.kernel[3] / 2 - 1][conv.stride[3] - 1];
  }

  void run(const Launch& launch) const override {
    const int64_t channels = conv_.groups, taps = conv_.taps;
    const bool turned = conv_.pass == Pass::InputGradient;
    copy_matrix(taps, channels, Matrix<T>{launch.get<T>(2), 1, taps},
                scratch<T>(launch, weights_) + (turned ? (taps - 1) * channels : 0),
                turned ? -channels : channels);
    partition_.run([&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin / strips_; row * strips_ < end; ++row) {
        run_row(launch, row, std::max<int64_t>(begin - row * strips_, 0),
                std::min(end - row * strips_, strips_));
      }
    });
  }

 private:
  void run_row(const Launch& launch, int64_t row, int64_t begin, int64_t end) const {
    const Images &source = conv_.source(), &target = conv_.target();
    const Point &size = target.size,
                at{row / (size[1] * size[2]), row / size[2] % size[1], row % size[2], 0};
    const Point first = conv_.first_tap();
    Strip<T> strip;
    strip.channels = target.channels, strip.pixel_stride = source.stride[3], strip.row_count = 0;
    strip.accumulates = conv_.addend_stride != 0;
    strip.bias = strip.accumulates ? nullptr : launch.get<T>(3);
    strip.least = conv_.activation == Activation::Relu ? 0 : -INFINITY;

    const T* weights = scratch<T>(launch, weights_);
    for_each_point({1, conv_.kernel[1], conv_.kernel[2], 1}, [&](const Point& tap) {
      Point pixel{};
      bool inside = true;
      for (int i = 0; i < kAxes - 1; ++i) {
        pixel[i] = first[i] + at[i] * conv_.stride[i] + tap[i] * conv_.dilation[i];
        inside &= 0 <= pixel[i] && pixel[i] < source.size[i];
      }
      if (inside)
        strip.rows[strip.row_count++] = {launch.get<T>(1) + dot(pixel, source.stride), weights};
      weights += conv_.kernel[3] * strip.channels;
    });

    for (int64_t w = begin * kStripWidth; w < end * kStripWidth; w += kStripWidth) {
      const int64_t left = first[3] + w * conv_.stride[3];
      strip.first = left * strip.pixel_stride, strip.inside = pixels_inside(left, source.size[3]);
      strip.length = std::min<int64_t>(kStripWidth, size[3] - w);
      strip.out = launch.get<T>(0) + (row * size[3] + w) * strip.channels;
      slide_(strip);
      if (conv_.activation > Activation::Relu)
        activate(conv_.activation, strip.out, strip.length * strip.channels);
    }
  }

  const Convolution conv_;
  const int64_t strips_;
  const Partition partition_;
  const size_t weights_;
  void (*slide_)(const Strip<T>&);
};

}  // namespace

PlanPtr plan_sliding(const Convolution& conv) {
  const int64_t width = conv.kernel[3];
  const bool pass =
      conv.pass == Pass::Forward || (conv.pass == Pass::InputGradient && !conv.is_strided());
  const bool kernel = (width == 3 || width == 5 || width == 7) &&
                      conv.taps / width <= kMostKernelRows && conv.stride[3] <= 2 &&
                      conv.dilation[3] == 1;
  const bool channels = conv.inputs == 1 && conv.outputs == 1 && conv.groups >= conv.lanes() &&
                        conv.source().channel_stride == 1 &&
                        (conv.addend_stride == 0 || conv.groups % conv.lanes() == 0);
  if (!pass || !kernel || !channels) return nullptr;
  return plan_for_float<SlidingPlan>(conv.dtype, conv);
}

}  // namespace tinyflux::cpu

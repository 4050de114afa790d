// The shape of a convolution, and its division into pieces that fit a cache.
#pragma once

#include <array>
#include <optional>

#include "cpu/gemm/microkernel.h"
#include "cpu/lookahead.h"

namespace tinyflux::cpu {

// A position or size along (batch, depth, height, width). Convolutions of lower rank have leading
// spatial axes of size 1, and the batch is an axis along which the kernel has size 1.
inline constexpr int kAxes = 4;
using Point = std::array<int64_t, kAxes>;

constexpr int64_t volume(const Point& p) { return p[0] * p[1] * p[2] * p[3]; }
constexpr Point operator*(const Point& p, const Point& q) {
  return {p[0] * q[0], p[1] * q[1], p[2] * q[2], p[3] * q[3]};
}
constexpr int64_t dot(const Point& p, const Point& q) {
  return p[0] * q[0] + p[1] * q[1] + p[2] * q[2] + p[3] * q[3];
}
constexpr Point dense_strides(const Point& size, int64_t unit) {
  return {size[1] * size[2] * size[3] * unit, size[2] * size[3] * unit, size[3] * unit, unit};
}

// Calls `body(point)` for every point below `size`, in row-major order.
template <class Body>
TINYFLUX_INLINE void for_each_point(const Point& size, Body body) {
  for (int64_t n = 0; n < size[0]; ++n) {
    for (int64_t d = 0; d < size[1]; ++d) {
      for (int64_t h = 0; h < size[2]; ++h) {
        for (int64_t w = 0; w < size[3]; ++w) body(Point{n, d, h, w});
      }
    }
  }
}

// Writes `origin + dot(point, stride)` for every point below `size`.
void list_offsets(const Point& size, const Point& stride, int64_t origin, int64_t* offsets);

// A bit for each of 31 pixels from `first` on: whether it lies on an axis of `size` pixels.
inline unsigned pixels_inside(int64_t first, int64_t size) {
  auto below = [&](int64_t pixel) { return (1u << std::clamp<int64_t>(pixel - first, 0, 31)) - 1; };
  return below(size) & ~below(0);
}

// The layout of a batch of images.
struct Images {
  explicit Images(const Layout& layout);

  // The distance between consecutive pixels, if it is the same throughout the axes from `axis` on.
  std::optional<int64_t> pixel_stride(int axis = 0) const;
  bool is_channels_last() const;

  Point size, stride;
  int64_t channels, channel_stride;
};

enum class Pass { Forward, InputGradient, WeightGradient };

// A request to one of the three kernels, with its operands named by their part in the forward pass.
struct Convolution {
  Convolution(const Request& request, Pass pass);

  // The images that a pass slides its window over, and those that it has one pixel of per window.
  const Images& source() const { return pass == Pass::InputGradient ? output : input; }
  const Images& target() const { return pass == Pass::InputGradient ? input : output; }
  int64_t weight_size() const { return output.channels * inputs * taps; }
  int64_t lanes() const { return kVectorBytes / itemsize(dtype); }
  bool is_strided() const { return stride != Point{1, 1, 1, 1}; }
  // The first source pixel that target pixel 0 reads. An input gradient must not be strided.
  Point first_tap() const;
  // Whether each of several groups has one source or one target channel, and few of the other.
  bool is_depthwise() const {
    return groups > 1 && std::min(inputs, outputs) == 1 && std::max(inputs, outputs) <= 4;
  }

  Pass pass;
  DType dtype;
  int threads;
  Images input, output;
  Point kernel, stride, pad, dilation;
  int64_t groups, inputs, outputs;  // the last two count one group's channels
  int64_t taps;
  Activation activation = Activation::Identity;
  int64_t addend_stride = 0;  // between pixels: zero for a bias
};

struct Box {
  Point begin, size;
};

// Which pixels a grid of windows covers. Along each axis, window q has the pixels
// `first + (q * step + j) * skip` for j below `reach`. Those outside the images are zero.
struct Window {
  Point step{1, 1, 1, 1}, reach{1, 1, 1, 1}, first{}, skip{1, 1, 1, 1};

  // The size of the patch that a box of windows covers.
  Point extent(const Point& windows) const;
};

// A grid of windows, cut into nearly equal boxes.
class Boxes {
 public:
  // Boxes have at most `most_windows` windows and, unless that would make their patches overlap too
  // much, patches of at most `most_pixels`. They share out evenly into `parts` if they can without
  // falling below `least_windows`.
  Boxes(const Point& grid, const Window& window, int64_t most_windows, int64_t most_pixels,
        int64_t parts, int64_t least_windows = 1);
  Boxes() = default;

  int64_t count() const { return volume(counts_); }
  Point largest() const;
  bool are_contiguous() const;  // whether each is a range of the grid in row-major order
  Box operator[](int64_t index) const;

 private:
  Point grid_{}, counts_{1, 1, 1, 1};
};

// Copies `channels` channels of the patch under a box of windows into a dense channels-last array,
// `pitch` elements a pixel, zeroing the padding. With a `map`, channel i is the images' `map[i]`.
template <class T>
void copy_patch(const T* data, const Images& images, const Window& window, const Box& box,
                int64_t channels, int64_t pitch, T* patch, const int64_t* map = nullptr);

// Lists what `copy_patch` would read.
template <class T>
void expect_patch(Lookahead& ahead, const T* data, const Images& images, const Window& window,
                  const Box& box, int64_t channels);

// The part of `total` that the `index`th of `parts` nearly equal shares has, in whole `unit`s.
Span share(int64_t total, int64_t parts, int64_t index, int64_t unit = 1);

// A division of `independent` products into tasks, by rows and by columns.
struct Division {
  // Estimates, in cycles for all the products together.
  struct Costs {
    double once;
    double per_row_part;     // done again by every part of the rows
    double per_column_part;  // done again by every part of the columns
  };

  Division(int64_t independent, int64_t most_rows, int64_t most_columns, Costs costs, int threads);
  Division() = default;

  // One task: which product, which part of the rows and so which boxes, and which columns.
  struct Task {
    int64_t product, part;
    Span boxes, columns;
  };
  Task task(int64_t index, const Boxes& boxes, int64_t total_columns, int64_t unit) const {
    const int64_t part = index % rows, rest = index / rows;
    return {rest / columns, part, share(boxes.count(), rows, part),
            share(total_columns, columns, rest % columns, unit)};
  }

  int64_t rows = 1, columns = 1;
  int workers = 1;
};

}  // namespace tinyflux::cpu

#include "cpu/conv/geometry.h"

#include <cmath>

#include "cpu/transpose.h"

namespace tinyflux::cpu {
namespace {

// Spatial values, aligned at the last axis.
Point spatial(const int64_t* first, const int64_t* last, int64_t batch, int64_t missing) {
  Point point{batch, missing, missing, missing};
  std::copy_backward(first, last, point.end());
  return point;
}

Point attribute(const Request& request, const char* name, int64_t neutral) {
  const std::vector<int64_t>& values = request.integers(name);
  return spatial(values.data(), values.data() + values.size(), neutral, neutral);
}

}  // namespace

// The part of a patch that is inside the images.
struct Overlap {
  Overlap(const Images& images, const Window& window, const Box& box)
      : extent(window.extent(box.size)), stride(images.stride * window.skip) {
    for (int i = 0; i < kAxes; ++i) {
      const int64_t skip = window.skip[i],
                    first = window.first[i] + box.begin[i] * window.step[i] * skip;
      auto reaching = [&](int64_t pixel) {
        return skip == 1 ? pixel - first : ceil_div(pixel - first, skip);
      };
      low[i] = std::clamp<int64_t>(reaching(0), 0, extent[i]);
      size[i] = std::clamp<int64_t>(reaching(images.size[i]), low[i], extent[i]) - low[i];
      origin += (first + low[i] * skip) * images.stride[i];
    }
  }

  Point extent, stride;  // the patch's size, and the distances between its pixels in the images
  Point low, size;
  int64_t origin = 0;  // of pixel `low` in the images
};

void list_offsets(const Point& size, const Point& stride, int64_t origin, int64_t* offsets) {
  const int64_t width = size[3], step = stride[3];
  for_each_point({size[0], size[1], size[2], 1}, [&](const Point& row) {
    int64_t offset = origin + dot(row, stride);
    for (int64_t w = 0; w < width; ++w, offset += step) *offsets++ = offset;
  });
}

Images::Images(const Layout& layout)
    : size(spatial(layout.shape.begin() + 2, layout.shape.end(), layout.shape[0], 1)),
      stride(spatial(layout.strides.begin() + 2, layout.strides.end(), layout.strides[0], 0)),
      channels(layout.shape[1]),
      channel_stride(channels == 1 ? 1 : layout.strides[1]) {}

std::optional<int64_t> Images::pixel_stride(int axis) const {
  int64_t pixels = 1, result = channels;
  for (int i = kAxes - 1; i >= axis; pixels *= size[i--]) {
    if (size[i] == 1) continue;
    if (pixels == 1) result = stride[i];
    if (stride[i] != pixels * result) return std::nullopt;
  }
  return result;
}

bool Images::is_channels_last() const { return channel_stride == 1 && pixel_stride() == channels; }

Convolution::Convolution(const Request& request, Pass pass)
    : pass(pass),
      dtype(request[0].dtype),
      threads(request.threads),
      input(request[pass == Pass::Forward         ? 1
                    : pass == Pass::InputGradient ? 0
                                                  : 2]),
      output(request[pass == Pass::Forward ? 0 : 1]),
      stride(attribute(request, "stride", 1)),
      pad(attribute(request, "pad", 0)),
      dilation(attribute(request, "dilation", 1)),
      groups(request.integer("groups")),
      inputs(input.channels / groups),
      outputs(output.channels / groups) {
  const Dims& weight = request[pass == Pass::WeightGradient ? 0 : 2].shape;
  kernel = spatial(weight.begin() + 2, weight.end(), 1, 1);
  taps = volume(kernel);
  if (pass == Pass::WeightGradient) return;
  activation = Activation(request.integer("activation"));
  if (request[3].ndim() > 1) addend_stride = target().channels;
}

Point Convolution::first_tap() const {
  Point first;
  for (int i = 0; i < kAxes; ++i) {
    first[i] = pass == Pass::InputGradient ? pad[i] - (kernel[i] - 1) * dilation[i] : -pad[i];
  }
  return first;
}

Point Window::extent(const Point& windows) const {
  Point result;
  for (int i = 0; i < kAxes; ++i) result[i] = (windows[i] - 1) * step[i] + reach[i];
  return result;
}

Boxes::Boxes(const Point& grid, const Window& window, int64_t most_windows, int64_t most_pixels,
             int64_t parts, int64_t least_windows)
    : grid_(grid) {
  // What it costs to copy a pixel more than once, and to copy in short rows.
  auto waste = [&](const Point& size) {
    Point extent = window.extent(size);
    return double(volume(extent)) / volume(size) * (1 + 2.0 / extent[3]);
  };
  const double tolerable = 2.5 * waste(grid);
  for (;;) {
    const Point size = largest();
    const bool needed = volume(size) > most_windows || count() < parts;
    const bool uneven = count() % parts != 0 && count() < 8 * parts;
    if (!needed && !uneven && volume(window.extent(size)) <= most_pixels) return;

    std::optional<Boxes> best;
    for (int i = 0; i < kAxes; ++i) {
      if (size[i] == 1) continue;
      Boxes next = *this;
      int64_t smaller = size[i] - std::max<int64_t>(size[i] / 16, 1);
      next.counts_[i] = ceil_div(grid[i], smaller);
      if (!best || waste(next.largest()) < 0.999 * waste(best->largest())) best = next;
    }
    if (!best) return;
    const Point smaller = best->largest();
    if (!needed && (waste(smaller) > tolerable || volume(smaller) < least_windows)) return;
    *this = *best;
  }
}

Point Boxes::largest() const {
  Point size;
  for (int i = 0; i < kAxes; ++i) size[i] = ceil_div(grid_[i], counts_[i]);
  return size;
}

bool Boxes::are_contiguous() const {
  int axis = 0;
  while (axis < kAxes - 1 && counts_[axis] == grid_[axis]) ++axis;
  return std::all_of(counts_.begin() + axis + 1, counts_.end(),
                     [](int64_t count) { return count == 1; });
}

Box Boxes::operator[](int64_t index) const {
  Box box;
  for (int i = kAxes - 1; i >= 0; index /= counts_[i--]) {
    Span span = share(grid_[i], counts_[i], index % counts_[i]);
    box.begin[i] = span.begin, box.size[i] = span.end - span.begin;
  }
  return box;
}

template <class T>
void copy_patch(const T* data, const Images& images, const Window& window, const Box& box,
                int64_t channels, int64_t pitch, T* patch, const int64_t* map) {
  const Overlap overlap(images, window, box);
  const Point patch_stride = dense_strides(overlap.extent, pitch);
  const int64_t width = overlap.size[3], step = overlap.stride[3];
  const int64_t size = overlap.extent[0] * patch_stride[0];
  const bool contiguous = images.channel_stride == 1 && step == channels && pitch == channels;
  T* written = patch;
  // Lanes past the last channel are computed on, and whatever they held might be slow denormals.
  if (width == 0 || (pitch > channels && channels % kLanes<T> != 0))
    zero_row(patch, size), written += size;
  if (width == 0) return;

  T* const first = patch + dot(overlap.low, patch_stride);
  for_each_point({overlap.size[0], overlap.size[1], overlap.size[2], 1}, [&](const Point& row) {
    const T* from = data + overlap.origin + dot(row, overlap.stride);
    T* to = first + dot(row, patch_stride);
    zero_row(written, to - written);
    written = std::max(written, to + width * pitch);
    if (map) {
      for (int64_t w = 0; w < width; ++w) {
        for (int64_t c = 0; c < channels; ++c) {
          to[w * pitch + c] = from[w * step + map[c] * images.channel_stride];
        }
      }
    } else if (contiguous) {
      copy_row(from, width * channels, to);
    } else {
      copy_matrix(width, channels, Matrix<T>{from, step, images.channel_stride}, to, pitch);
    }
  });
  zero_row(written, patch + size - written);
}

template <class T>
void expect_patch(Lookahead& ahead, const T* data, const Images& images, const Window& window,
                  const Box& box, int64_t channels) {
  const Overlap overlap(images, window, box);
  Point size = overlap.size;
  const int64_t step = overlap.stride[3];
  for (int i = 2; i >= 0 && (size[i] == 1 || overlap.stride[i] == size[3] * step); --i) {
    size[3] *= std::exchange(size[i], 1);
  }
  for_each_point({size[0], size[1], size[2], 1}, [&](const Point& row) {
    ahead.add(data + overlap.origin + dot(row, overlap.stride), size[3], step, channels,
              images.channel_stride);
  });
}

template void expect_patch(Lookahead&, const float*, const Images&, const Window&, const Box&,
                           int64_t);
template void expect_patch(Lookahead&, const double*, const Images&, const Window&, const Box&,
                           int64_t);
template void copy_patch(const float*, const Images&, const Window&, const Box&, int64_t, int64_t,
                         float*, const int64_t*);
template void copy_patch(const double*, const Images&, const Window&, const Box&, int64_t, int64_t,
                         double*, const int64_t*);

Span share(int64_t total, int64_t parts, int64_t index, int64_t unit) {
  if (parts == 1) return {0, total};
  const int64_t units = ceil_div(total, unit);
  return {index * units / parts * unit, std::min(total, (index + 1) * units / parts * unit)};
}

Division::Division(int64_t independent, int64_t most_rows, int64_t most_columns, Costs costs,
                   int threads) {
  constexpr double kForkCycles = 8000;
  double best = costs.once + costs.per_row_part + costs.per_column_part;
  threads = std::min<double>(threads, best / kForkCycles);
  if (threads < 2) return;
  const int64_t most = ceil_div(8 * threads, independent);
  for (int64_t r = 1; r <= std::min(most, most_rows); ++r) {
    for (int64_t c = 1; c <= std::min(most / r, most_columns); ++c) {
      double height = 1.0 / r, width = double(ceil_div(most_columns, c)) / most_columns;
      double task =
          costs.once * height * width + costs.per_row_part * width + costs.per_column_part * height;
      int64_t tasks = independent * r * c;
      // Threads never run quite level, and the others wait for the last task.
      double cycles = (ceil_div(tasks, threads) + 0.15) * task / independent + kForkCycles;
      if (cycles >= best) continue;
      best = cycles, rows = r, columns = c, workers = std::min<int64_t>(threads, tasks);
    }
  }
}

}  // namespace tinyflux::cpu

// The three passes of convolution as implicit matrix products, for what cuDNN does not take.
// The host defines T, kColumns and kPass, so that only the pass in use is compiled.
#include "tiles.cuh"

enum Pass { kForward, kInputGradient, kWeightGradient };

struct Point {
  int sample, at[3];
};

// Where the cells of a box of three axes lie, in row-major order.
struct Box {
  i64 sizes[3];

  DEVICE int volume() const { return sizes[0] * sizes[1] * sizes[2]; }
  DEVICE Point point(unsigned index) const {
    Point p;
    UNROLL for (int d = 2; d >= 0; --d) {
      p.at[d] = index % unsigned(sizes[d]);
      index /= unsigned(sizes[d]);
    }
    p.sample = index;
    return p;
  }
};

struct Images {
  T* data;
  Box box;
  i64 channels;  // in a group
  i64 sample_step, channel_step, steps[3];

  DEVICE T* at(const Point& p, int group, int channel) const {
    i64 offset = p.sample * sample_step + (group * channels + channel) * channel_step;
    UNROLL for (int d = 0; d < 3; ++d) offset += p.at[d] * steps[d];
    return data + offset;
  }
  // Zero outside the image.
  DEVICE Real read(const Point& p, int group, int channel) const {
    UNROLL for (int d = 0; d < 3; ++d) {
      if (p.at[d] < 0 || p.at[d] >= box.sizes[d]) return 0;
    }
    return convert<Real>(*at(p, group, channel));
  }
};

struct Convolution {
  Images x, y;
  Box taps;
  i64 samples, stride[3], pad[3], dilation[3];

  // Of a row-major weight.
  DEVICE i64 weight_offset(int group, int output, int input, int tap) const {
    return ((group * y.channels + output) * x.channels + input) * taps.volume() + tap;
  }
  // What a pixel of y meets through a tap.
  DEVICE Real x_under(int pixel, int tap, int group, int channel) const {
    Point p = y.box.point(pixel);
    const Point t = taps.point(tap);
    UNROLL for (int d = 0; d < 3; ++d) p.at[d] =
        p.at[d] * stride[d] + t.at[d] * dilation[d] - pad[d];
    return x.read(p, group, channel);
  }
  // What a pixel of x meets through a tap.
  DEVICE Real y_over(int pixel, int tap, int group, int channel) const {
    Point p = x.box.point(pixel);
    const Point t = taps.point(tap);
    UNROLL for (int d = 0; d < 3; ++d) {
      const int distance = p.at[d] + pad[d] - t.at[d] * dilation[d];
      p.at[d] = distance % int(stride[d]) ? -1 : distance / int(stride[d]);
    }
    return y.read(p, group, channel);
  }
};

// The part of the result that this block makes.
struct Corner {
  int group, row, column;

  DEVICE Corner(int rows, int columns) {
    i64 index = blockIdx.x;
    column = take(index, (columns + kColumns - 1) / kColumns) * kColumns;
    row = take(index, (rows + kRows - 1) / kRows) * kRows;
    group = index;
  }
};

// Rows are the target's pixels, and columns its channels. `addend` is a bias, or lies as it does.
DEVICE void make_images(const Convolution& conv, const T* weight, const T* addend, bool is_bias) {
  constexpr bool forward = kPass == kForward;
  __shared__ Panels panels;
  const Images &target = forward ? conv.y : conv.x, &source = forward ? conv.x : conv.y;
  const int pixels = conv.samples * target.box.volume(), depth = source.channels;
  const Corner corner(pixels, target.channels);
  Tile<kColumns> tile;
  multiply<kAlongDepth, kAlongDepth>(
      tile, panels, 0, conv.taps.volume() * depth,
      [&](int r, int k) -> Real {
        if (corner.row + r >= pixels) return 0;
        return forward ? conv.x_under(corner.row + r, k / depth, corner.group, k % depth)
                       : conv.y_over(corner.row + r, k / depth, corner.group, k % depth);
      },
      [&](int c, int k) -> Real {
        const int own = corner.column + c, other = k % depth;
        if (own >= target.channels) return 0;
        return convert<Real>(weight[conv.weight_offset(corner.group, forward ? own : other,
                                                       forward ? other : own, k / depth)]);
      });
  UNROLL for (int i = 0; i < kRowsEach; ++i) {
    const int pixel = corner.row + tile.row(i);
    if (pixel >= pixels) break;
    T* out = target.at(target.box.point(pixel), corner.group, 0);
    const i64 start = is_bias ? corner.group * target.channels : out - target.data;
    UNROLL for (int j = 0; j < tile.kEach; ++j) {
      const int channel = corner.column + tile.column(j);
      if (channel >= target.channels) break;
      const Real more = addend ? convert<Real>(addend[start + channel]) : 0;
      out[channel] = convert<T>(tile.cells[i][j] + more);
    }
  }
}

// Rows are outputs, and columns are taps and inputs. Each `share` of the pixels makes a weight of
// its own, `size` elements after the last, and the host adds them.
DEVICE void make_weights(const Convolution& conv, Real* parts, i64 size, i64 share) {
  __shared__ Panels panels;
  const int inputs = conv.x.channels, columns = conv.taps.volume() * inputs;
  const Corner corner(conv.y.channels, columns);
  const i64 pixels = conv.samples * conv.y.box.volume(), first = blockIdx.y * share;
  Tile<kColumns> tile;
  multiply<kAcrossDepth, kAcrossDepth>(
      tile, panels, first, smaller(first + share, pixels),
      [&](int r, int pixel) -> Real {
        if (corner.row + r >= conv.y.channels) return 0;
        return conv.y.read(conv.y.box.point(pixel), corner.group, corner.row + r);
      },
      [&](int c, int pixel) -> Real {
        const int column = corner.column + c;
        if (column >= columns) return 0;
        return conv.x_under(pixel, column / inputs, corner.group, column % inputs);
      });
  tile.each([&](Real sum, int i, int j) {
    const int output = corner.row + tile.row(i), column = corner.column + tile.column(j);
    if (output >= conv.y.channels || column >= columns) return;
    parts[blockIdx.y * size +
          conv.weight_offset(corner.group, output, column % inputs, column / inputs)] = sum;
  });
}

KERNEL images(const __grid_constant__ Convolution conv, const T* weight, const T* addend,
              i64 is_bias) {
  if constexpr (kPass != kWeightGradient) make_images(conv, weight, addend, is_bias);
}

KERNEL weights(const __grid_constant__ Convolution conv, Real* parts, i64 size, i64 share) {
  if constexpr (kPass == kWeightGradient) make_weights(conv, parts, size, share);
}

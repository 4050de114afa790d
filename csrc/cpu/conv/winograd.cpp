// Stride-1 3x3 convolution in a quarter of the multiplications, as 36 matrix products.
//
// The transformed operands are several times the size of the originals, so none is ever stored
// whole: each task transforms what it is about to multiply, and the result stays in its cache.
#include "cpu/conv/winograd.h"

#include <cmath>

#include "cpu/conv/plans.h"

namespace tinyflux::cpu {
namespace winograd {
namespace {

// Rough cycles to transform one vector's worth of tiles or filters.
constexpr double kTileCycles = 200, kFilterCycles = 200;

// Where each box transforms the filters again, fewer tiles than this cost more than uneven shares.
constexpr int64_t kLeastTiles = 24;

// 36 matrices, one for each product. They start an odd number of cache lines apart, or else a
// transform's 36 stores would fall in one cache set.
template <class T>
struct Stack {
  static int64_t stride_for(int64_t elements) {
    constexpr int64_t line = 64 / sizeof(T);
    return round_up(elements, line) | line;
  }

  T* operator[](int product) const { return data + product * stride; }
  // One vector of each matrix in turn.
  auto reader(int64_t at) const {
    return [from = data + at, step = stride](int, int) mutable {
      Vec<T> value = load(from);
      conceal(from += step);
      return value;
    };
  }
  auto writer(int64_t at) const {
    return [to = data + at, step = stride](int, int, Vec<T> value) mutable {
      store(to, value);
      __builtin_prefetch(to + 2 * kLanes<T>, 1);  // The hardware does not follow 36 streams.
      conceal(to += step);
    };
  }

  T* data;
  int64_t stride;
};

Point tile_grid(const Images& target) {
  const Point& size = target.size;
  return {size[0], size[1], ceil_div(size[2], kOutputs), ceil_div(size[3], kOutputs)};
}

constexpr Window kTargetWindow{{1, 1, kOutputs, kOutputs}, {1, 1, kOutputs, kOutputs}};

// The 6x6 source pixels of each tile.
Window source_window(const Convolution& conv) {
  return {kTargetWindow.step, {1, 1, kPoints, kPoints}, conv.first_tap()};
}

// Whether tiles can be read where they are, or must first be copied into whole vectors.
template <class T>
bool has_whole_vectors(const Images& images, int64_t channels) {
  return images.channel_stride == 1 && channels % kLanes<T> == 0;
}

// Transforms some channels of a box of tiles into matrices with a row, `pitch` long, for each tile.
template <class Transform, class T>
void transform_tiles(const T* data, const Images& images, const Window& window, const Box& box,
                     int64_t channels, T* patch, Stack<T> to, int64_t pitch) {
  constexpr int side = Transform::kFrom;
  Point size = images.size, stride = images.stride, corner = box.begin * window.step;
  for (int i = 0; i < kAxes; ++i) corner[i] += window.first[i];
  if (!has_whole_vectors<T>(images, channels)) {
    copy_patch(data, images, window, box, channels, round_up(channels, kLanes<T>), patch);
    size = window.extent(box.size), stride = dense_strides(size, round_up(channels, kLanes<T>));
    data = patch, corner = {};
  }
  for_each_point(box.size, [&](const Point& tile) {
    Point at = tile * window.step;
    for (int i = 0; i < kAxes; ++i) at[i] += corner[i];
    const unsigned rows = pixels_inside(at[1], size[1]) & 1 ? pixels_inside(at[2], size[2]) : 0;
    const unsigned columns = pixels_inside(at[3], size[3]);
    const int64_t across = stride[3], down = stride[2] - side * across;
    for (int64_t c = 0; c < channels; c += kLanes<T>) {
      const T* from = data + dot(at, stride) + c;
      unsigned wanted = 0;
      transform<Transform>(
          [&](int i, int j) __attribute__((always_inline)) {
            if (j == 0) conceal(wanted = rows >> i & 1 ? columns : 0);
            Vec<T> pixel{};
            if (wanted >> j & 1) [[likely]] {
              pixel = load(from);
            }
            conceal(from += j == side - 1 ? across + down : across);
            return pixel;
          },
          to.writer(c));
    }
    to.data += pitch;
  });
}

// c (m, n) = a (m, k) @ b (k, n) for each of the 36 products, plus c if `add`. n is whole vectors,
// and at most a panel.
template <int RowStride, class T>
void multiply_stacks(int64_t m, int64_t n, int64_t k, Stack<T> a, int64_t a_step, Stack<T> b,
                     Stack<T> c, bool add, Lookahead& ahead) {
  const int64_t tiles = ceil_div(m, tile_rows_for<T>(n)), rows = m / tiles, taller = m % tiles;
  const DenseTile<T> kernels[] = {dense_tile<T, RowStride>(rows, n / kLanes<T>),
                                  dense_tile<T, RowStride>(rows + (taller > 0), n / kLanes<T>)};
  for (int product = 0; product < kProducts; ++product) {
    for (int64_t tile = 0, i = 0; tile < tiles; i += rows + (tile++ < taller)) {
      ahead.step();
      kernels[tile < taller](k, a[product] + i * RowStride, a_step, b[product], c[product] + i * n,
                             add);
    }
  }
}

template <class T>
int64_t steps_to_multiply(int64_t m, int64_t n) {
  return kProducts * ceil_div(m, tile_rows_for<T>(n));
}

// The forward pass, and the input gradient, which is the same with the filters turned round.
template <class T>
class WinogradPlan : public TaskPlan {
 public:
  TINYFLUX_PLANNING explicit WinogradPlan(const Convolution& conv)
      : conv_(conv),
        weight_(conv),
        window_(source_window(conv)),
        depth_(conv.source().channels / conv.groups),
        columns_(conv.target().channels / conv.groups) {
    variant = "winograd";
    const Point grid = tile_grid(conv.target());
    const double tiles = volume(grid), vectors = conv.groups * ceil_div(columns_, kLanes<T>);
    // For a few tiles the filters are most of the work, and a smaller block of them stays nearer.
    panel_ = tiles <= 16 ? 2 * kLanes<T> : kPanel<T>;
    const int64_t width = round_up(std::min(columns_, panel_), kLanes<T>);
    const int64_t budget = kCacheBytes / sizeof(T) / kProducts;
    keeps_filters_ = packed_size<T>(depth_, columns_) <= budget * 0.6;
    block_depth_ = block_size(depth_, kDenseDepth, kLanes<T>);
    const int64_t most_tiles = keeps_filters_ ? 18 : 56;

    Division::Costs costs{tiles * vectors * (20 * depth_ + kTileCycles),
                          kFilterCycles * vectors * depth_,
                          tiles * kTileCycles * conv.source().channels / kLanes<T>};
    int64_t most_parts = ceil_div(volume(grid), 4);
    // Filters that are made again for every box cost little more when full boxes are shared out.
    if (!keeps_filters_ && tiles >= 2 * most_tiles) {
      costs.per_row_part *= 0.2;
      const int64_t full = Boxes(grid, window_, most_tiles, INT64_MAX, 1).count();
      most_parts = std::min(most_parts, std::max<int64_t>(full, conv.threads));
    }
    division_ = Division(conv.groups, most_parts, ceil_div(columns_, panel_), costs, conv.threads);
    boxes_ = Boxes(grid, window_, most_tiles, INT64_MAX, division_.rows,
                   keeps_filters_ ? 1 : kLeastTiles);
    division_.rows = std::min(division_.rows, boxes_.count());

    const int64_t box = volume(boxes_.largest()), pitch = round_up(block_depth_, kLanes<T>);
    const int64_t chunks = ceil_div(depth_, block_depth_);
    input_stride_ = Stack<T>::stride_for(box * kDenseDepth);
    filter_stride_ = Stack<T>::stride_for(block_depth_ * width);
    product_stride_ = Stack<T>::stride_for(box * width);
    const bool copies = !has_whole_vectors<T>(conv.source(), depth_);
    patch_ = reserve<T>(copies ? volume(window_.extent(boxes_.largest())) * pitch : 0);
    inputs_ = reserve<T>(kProducts * input_stride_ * chunks);
    filters_ = reserve<T>(kProducts * filter_stride_ *
                          (keeps_filters_ ? chunks * ceil_div(columns_, panel_) : 1));
    products_ = reserve<T>(kProducts * product_stride_);
    set_tasks(conv.groups * division_.columns * division_.rows, division_.workers);
  }

 private:
  void run_task(const Launch& own, int64_t task, const Launch&) const override {
    const auto [group, part, boxes, columns] = division_.task(task, boxes_, columns_, panel_);
    const Images& source = conv_.source();
    const T* input = own.get<T>(1) + group * depth_ * source.channel_stride;
    const Stack<T> products{scratch<T>(own, products_), product_stride_};

    for (int64_t index = boxes.begin; index < boxes.end; ++index) {
      const Box box = boxes_[index];
      // With few channels there is little arithmetic for each pixel, and memory sets the pace.
      Lookahead ahead;
      if (depth_ * columns_ < 64 * 64) {
        expect_patch(ahead, own.get<T>(0) + group * columns_, conv_.target(), kTargetWindow, box,
                     columns_);
        if (index + 1 < boxes.end) {
          expect_patch(ahead, input, source, window_, boxes_[index + 1], depth_);
        }
        ahead.spread_over(steps_to_multiply<T>(volume(box.size), columns_));
      }
      Stack<T> filters{scratch<T>(own, filters_), filter_stride_};
      for (int64_t j = columns.begin; j < columns.end; j += panel_) {
        const int64_t width = std::min<int64_t>(panel_, columns.end - j);
        const int64_t lanes = round_up(width, kLanes<T>);
        Stack<T> inputs{scratch<T>(own, inputs_), input_stride_};
        for (int64_t c = 0; c < depth_; c += block_depth_, inputs.data = inputs[kProducts]) {
          const int64_t depth = std::min(block_depth_, depth_ - c);
          if (j == columns.begin) {
            transform_tiles<Spread>(input + c * source.channel_stride, source, window_, box, depth,
                                    scratch<T>(own, patch_), inputs, kDenseDepth);
          }
          if (!keeps_filters_ || index == boxes.begin) {
            transform_filters(own.get<T>(2),
                              group * weight_.group + j * weight_.column + c * weight_.depth, depth,
                              width, filters);
          }
          multiply_stacks<kDenseDepth>(volume(box.size), lanes, depth, inputs, 1, filters, products,
                                       c > 0, ahead);
          if (keeps_filters_) filters.data = filters[kProducts];
        }
        write_tiles(own, box, group * columns_ + j, width, products);
      }
    }
  }

  void transform_filters(const T* weights, int64_t origin, int64_t depth, int64_t width,
                         Stack<T> to) const {
    const int64_t lanes = round_up(width, kLanes<T>), stride = weight_.column;
    // The last place from which whole vectors can be read without passing the end of the weight.
    const int64_t safe = conv_.weight_size() - (kLanes<T> - 1) * stride - kTaps - kLanes<T>;
    const bool turned = conv_.pass == Pass::InputGradient;
    auto one = [&](int64_t c, int64_t j) __attribute__((always_inline)) {
      const int64_t at = origin + j * stride + c * weight_.depth;

      Vec<T> taps[kTaps];
      if (at <= safe && j + kLanes<T> <= width) {
        load_filters(weights + at, stride, kLanes<T>, false, taps);
      } else {
        load_filters(weights + at, stride, std::min<int64_t>(kLanes<T>, width - j), true, taps);
      }
      if (turned) {
        TINYFLUX_UNROLL for (int i = 0; i < kTaps / 2; ++i) std::swap(taps[i], taps[kTaps - 1 - i]);
      }
      transform<Evaluate<3>>([&](int y, int x) { return taps[3 * y + x]; },
                             to.writer(c * lanes + j));
    };
    // In the order of the weights in memory.
    const int64_t vectors = lanes / kLanes<T>;
    for (int64_t outer = 0; outer < (turned ? depth : vectors); ++outer) {
      for (int64_t inner = 0; inner < (turned ? vectors : depth); ++inner) {
        one(turned ? outer : inner, (turned ? inner : outer) * kLanes<T>);
      }
    }
  }

  void write_tiles(const Launch& own, const Box& box, int64_t column, int64_t width,
                   Stack<T> products) const {
    const Images& target = conv_.target();
    const Point pixel = dense_strides(target.size, 1), step = pixel * window_.step;
    const int64_t channels = target.channels, down = (pixel[2] - kOutputs) * channels;
    const T* addend = own.get<T>(3);
    const bool has_bias = addend && conv_.addend_stride == 0, accumulates = addend && !has_bias;
    const Vec<T> least = splat<T>(conv_.activation == Activation::Relu ? 0 : -INFINITY);
    int64_t at = 0;
    for_each_point(box.size, [&](const Point& tile) {
      auto remaining = [&](int axis) {
        return std::min<int64_t>(kOutputs,
                                 target.size[axis] - (box.begin[axis] + tile[axis]) * kOutputs);
      };
      const int64_t rows = remaining(2), length = remaining(3);
      T* out = own.get<T>(0) + (dot(box.begin, step) + dot(tile, step)) * channels + column;
      for (int64_t j = 0; j < width; j += kLanes<T>, at += kLanes<T>) {
        const int64_t count = std::min<int64_t>(kLanes<T>, width - j);
        const Vec<T> bias = has_bias ? load(addend + column + j, count) : Vec<T>{};
        T* to = out + j;
        transform<Combine<kOutputs>>(
            products.reader(at), [&](int y, int x, Vec<T> value) __attribute__((always_inline)) {
              if (y < rows && x < length) [[likely]] {
                value += accumulates ? load(to, count) : bias;
                store(to, value < least ? least : value, count);
              }
              conceal(to += x == kOutputs - 1 ? channels + down : channels);
            });
      }
      if (conv_.activation <= Activation::Relu) return;
      for_each_point({1, 1, rows, length}, [&](const Point& inner) {
        activate(conv_.activation, out + dot(inner, pixel) * channels, width);
      });
    });
  }

  const Convolution conv_;
  const WeightStrides weight_;
  const Window window_;
  const int64_t depth_, columns_;
  int64_t panel_;
  bool keeps_filters_;  // whether a task transforms its filters once, or again for every box
  Division division_;
  Boxes boxes_;
  int64_t block_depth_, input_stride_, filter_stride_, product_stride_;
  size_t patch_, inputs_, filters_, products_;
};

// The weight gradient. A panel of input channels is kept for a box of tiles, and output channels
// pass it a few at a time. Their products become filters at once, a quarter of the size.
template <class T>
class WinogradGradientPlan : public WeightGradientPlan<T> {
 public:
  TINYFLUX_PLANNING explicit WinogradGradientPlan(const Convolution& conv)
      : conv_(conv), window_(source_window(conv)), panels_(ceil_div(conv.inputs, kPanel<T>)) {
    this->variant = "winograd";
    const Point grid = tile_grid(conv.output);
    const double tiles = volume(grid), vectors = conv.groups * ceil_div(conv.inputs, kLanes<T>);
    const int64_t width = round_up(std::min<int64_t>(conv.inputs, kPanel<T>), kLanes<T>);
    division_ =
        Division(conv.groups * panels_, ceil_div(volume(grid), 8), ceil_div(conv.outputs, kRows),
                 {22 * tiles * vectors * conv.outputs, kFilterCycles * vectors * conv.outputs,
                  kTileCycles * tiles * vectors},
                 conv.threads);
    boxes_ = Boxes(grid, window_, 48, INT64_MAX, division_.rows, kLeastTiles);
    division_.rows = std::min(division_.rows, boxes_.count());

    const int64_t box = volume(boxes_.largest());
    input_stride_ = Stack<T>::stride_for(box * width);
    output_stride_ = Stack<T>::stride_for(box * kRows);
    product_stride_ = Stack<T>::stride_for(kRows * width);
    patch_ = this->template reserve<T>(volume(window_.extent(boxes_.largest())) *
                                       std::max(width, kRows));
    inputs_ = this->template reserve<T>(kProducts * input_stride_);
    outputs_ = this->template reserve<T>(kProducts * output_stride_);
    products_ = this->template reserve<T>(kProducts * product_stride_);
    this->set_tasks(conv.groups * panels_ * division_.columns * division_.rows, division_.workers);
    this->set_parts(division_.rows, conv);
  }

 private:
  static constexpr int64_t kRows = 16;

  void run_task(const Launch& own, int64_t task, const Launch& shared) const override {
    const auto [product, part, boxes, outputs] = division_.task(task, boxes_, conv_.outputs, kRows);
    const int64_t group = product / panels_, c = product % panels_ * kPanel<T>;
    const int64_t width = std::min<int64_t>(kPanel<T>, conv_.inputs - c);
    const int64_t lanes = round_up(width, kLanes<T>);
    const T* input = own.get<T>(2) + (group * conv_.inputs + c) * conv_.input.channel_stride;
    auto output = [&](int64_t o) {
      return own.get<T>(1) + (group * conv_.outputs + o) * conv_.output.channel_stride;
    };
    T* patch = Plan::scratch<T>(own, patch_);
    const Stack<T> x{Plan::scratch<T>(own, inputs_), input_stride_};
    const Stack<T> dy{Plan::scratch<T>(own, outputs_), output_stride_};
    const Stack<T> products{Plan::scratch<T>(own, products_), product_stride_};

    for (int64_t index = boxes.begin; index < boxes.end; ++index) {
      const Box box = boxes_[index];
      transform_tiles<Spread>(input, conv_.input, window_, box, width, patch, x, lanes);
      for (int64_t o = outputs.begin; o < outputs.end; o += kRows) {
        const int64_t rows = std::min(kRows, outputs.end - o);
        T* result =
            this->sum_of(shared, part) + ((group * conv_.outputs + o) * conv_.inputs + c) * kTaps;
        transform_tiles<Evaluate<kOutputs>>(output(o), conv_.output, kTargetWindow, box, rows,
                                            patch, dy, round_up(rows, kLanes<T>));

        Lookahead ahead;
        ahead.add(result, rows, conv_.inputs * kTaps, width * kTaps);
        if (o + rows < outputs.end) {
          expect_patch(ahead, output(o + rows), conv_.output, kTargetWindow, box,
                       std::min(kRows, outputs.end - o - rows));
        } else if (index + 1 < boxes.end) {
          expect_patch(ahead, input, conv_.input, window_, boxes_[index + 1], width);
          expect_patch(ahead, output(outputs.begin), conv_.output, kTargetWindow, boxes_[index + 1],
                       std::min(kRows, outputs.end - outputs.begin));
        }
        ahead.spread_over(steps_to_multiply<T>(rows, lanes));
        multiply_stacks<1>(rows, lanes, volume(box.size), dy, round_up(rows, kLanes<T>), x,
                           products, false, ahead);
        for (int64_t i = 0; i < rows; ++i) {
          write_filters(products, i * lanes, width,
                        index > boxes.begin || this->accumulates(shared, part),
                        result + i * conv_.inputs * kTaps);
        }
      }
    }
  }

  static void write_filters(Stack<T> products, int64_t at, int64_t count, bool add,
                            T* __restrict to) {
    alignas(Vec<T>) T filters[kPanel<T> * kTaps + kLanes<T>];
    for (int64_t j = 0; j < count; j += kLanes<T>) {
      Vec<T> taps[kTaps];
      transform<Combine<3>>(products.reader(at + j),
                            [&](int y, int x, Vec<T> value) { taps[3 * y + x] = value; });
      store_filters(taps, filters + j * kTaps);
    }
    if (!add) return copy_row(filters, count * kTaps, to);
    for (int64_t i = 0; i < count * kTaps; ++i) to[i] += filters[i];
  }

  const Convolution conv_;
  const Window window_;
  const int64_t panels_;
  Division division_;
  Boxes boxes_;
  int64_t input_stride_, output_stride_, product_stride_;
  size_t patch_, inputs_, outputs_, products_;
};

}  // namespace
}  // namespace winograd

bool winograd_wins(const Convolution& conv) {
  if (conv.kernel != Point{1, 1, 3, 3} || conv.is_strided() || conv.dilation != Point{1, 1, 1, 1}) {
    return false;
  }
  if (std::min(conv.inputs, conv.outputs) < 8) return false;
  const double inputs = ceil_div(conv.inputs, conv.lanes());
  const double outputs = ceil_div(conv.outputs, conv.lanes());
  const double filters =
      conv.pass == Pass::InputGradient ? inputs * conv.outputs : outputs * conv.inputs;
  const double direct = filters * (5.2 * volume(conv.target().size) + 60);
  const double tiles = volume(winograd::tile_grid(conv.target()));
  using winograd::kFilterCycles, winograd::kTileCycles;
  return filters * (21 * tiles + kFilterCycles) + kTileCycles * tiles * (inputs + outputs) < direct;
}

PlanPtr plan_winograd(const Convolution& conv) {
  if (conv.pass == Pass::WeightGradient) {
    return plan_for_float<winograd::WinogradGradientPlan>(conv.dtype, conv);
  }
  return plan_for_float<winograd::WinogradPlan>(conv.dtype, conv);
}

}  // namespace tinyflux::cpu

// Stride-1 3x3 convolution in a quarter of the multiplications, as 36 matrix products.
//
// The transformed operands are several times the size of the originals, so none is ever stored
// whole: each task transforms what it is about to multiply, and the result stays in its cache.
#include "cpu/conv/winograd.h"

#include "cpu/conv/plans.h"

namespace tinyflux::cpu {
namespace {

using namespace winograd;

// Rough cycles to transform one vector's worth of tiles or filters.
constexpr double kTileCycles = 200, kFilterCycles = 200;

// 36 matrices, one for each product. They start an odd number of cache lines apart, or else a
// transform's 36 stores would fall in one cache set.
template <class T>
struct Stack {
  static int64_t stride_for(int64_t elements) {
    constexpr int64_t line = 64 / sizeof(T);
    return round_up(elements, line) | line;
  }

  T* operator[](int product) const { return data + product * stride; }
  auto reader(int64_t at) const {
    return [from = data + at, step = stride](int i, int j) {
      return load(from + (i * kPoints + j) * step);
    };
  }
  auto writer(int64_t at) const {
    return [to = data + at, step = stride](int, int, Vec<T> value) mutable {
      store(to, value);
      to += step;
    };
  }

  T* data;
  int64_t stride;
};

Point tile_grid(const Images& target) {
  const Point& size = target.size;
  return {size[0], size[1], ceil_div(size[2], kOutputs), ceil_div(size[3], kOutputs)};
}

// The 6x6 source pixels of each tile.
Window source_window(const Convolution& conv) {
  Window window{{1, 1, kOutputs, kOutputs}, {1, 1, kPoints, kPoints}};
  for (int i = 1; i < kAxes; ++i) {
    window.first[i] =
        conv.pass == Pass::InputGradient ? conv.pad[i] + 1 - conv.kernel[i] : -conv.pad[i];
  }
  return window;
}

// Transforms `channels` channels of a box of tiles into matrices with a row for each tile.
template <class Transform, class T>
void transform_tiles(const T* data, const Images& images, const Window& window, const Box& box,
                     int64_t channels, T* patch, Stack<T> to) {
  const int64_t pitch = round_up(channels, kLanes<T>);
  copy_patch(data, images, window, box, channels, pitch, patch);
  const Point stride = dense_strides(window.extent(box.size), pitch), step = stride * window.step;
  int64_t at = 0;
  for_each_point(box.size, [&](const Point& tile) {
    const T* from = patch + dot(tile, step);
    for (int64_t c = 0; c < pitch; c += kLanes<T>, at += kLanes<T>) {
      transform<Transform>([&](int i, int j) { return load(from + c + i * stride[2] + j * pitch); },
                           to.writer(at));
    }
  });
}

// The forward pass, and the input gradient, which is the same with the filters turned round.
template <class T>
class WinogradPlan : public TaskPlan {
 public:
  explicit WinogradPlan(const Convolution& conv)
      : conv_(conv),
        weight_(conv),
        window_(source_window(conv)),
        depth_(conv.source().channels / conv.groups),
        columns_(conv.target().channels / conv.groups) {
    variant = "winograd";
    const Point grid = tile_grid(conv.target());
    const double tiles = volume(grid), vectors = conv.groups * ceil_div(columns_, kLanes<T>);
    const int64_t width = round_up(std::min<int64_t>(columns_, kPanel<T>), kLanes<T>);
    const int64_t budget = kCacheBytes / sizeof(T) / kProducts;
    keeps_filters_ = packed_size<T>(depth_, columns_) <= budget * 0.6;
    block_depth_ = block_size(depth_, keeps_filters_ ? 128 : 32, kLanes<T>);
    const int64_t most_tiles = keeps_filters_ ? 16 : 64;

    double filter_cycles = kFilterCycles * vectors * depth_;
    Division::Costs costs{tiles * vectors * (20 * depth_ + kTileCycles), filter_cycles,
                          tiles * kTileCycles * conv.source().channels / kLanes<T>};
    if (!keeps_filters_ && tiles >= 2 * most_tiles) costs.per_row_part *= 0.2;
    division_ = Division(conv.groups, ceil_div(volume(grid), 4), ceil_div(columns_, kPanel<T>),
                         costs, conv.threads);
    boxes_ = Boxes(grid, window_, most_tiles, INT64_MAX, division_.rows);
    division_.rows = std::min(division_.rows, boxes_.count());

    const int64_t box = volume(boxes_.largest()), pitch = round_up(block_depth_, kLanes<T>);
    const int64_t chunks = ceil_div(depth_, block_depth_);
    input_stride_ = Stack<T>::stride_for(box * pitch);
    filter_stride_ = Stack<T>::stride_for(block_depth_ * width);
    product_stride_ = Stack<T>::stride_for(box * width);
    patch_ = reserve<T>(volume(window_.extent(boxes_.largest())) * pitch);
    inputs_ = reserve<T>(kProducts * input_stride_ * chunks);
    filters_ = reserve<T>(kProducts * filter_stride_ *
                          (keeps_filters_ ? chunks * ceil_div(columns_, kPanel<T>) : 1));
    products_ = reserve<T>(kProducts * product_stride_);
    set_tasks(conv.groups * division_.columns * division_.rows, division_.workers);
  }

 private:
  void run_task(const Launch& own, int64_t task, const Launch&) const override {
    const Span boxes = share(boxes_.count(), division_.rows, task % division_.rows);
    task /= division_.rows;
    const Span columns = share(columns_, division_.columns, task % division_.columns, kPanel<T>);
    const int64_t group = task / division_.columns;
    const Images& source = conv_.source();
    const Stack<T> products{scratch<T>(own, products_), product_stride_};

    for (int64_t index = boxes.begin; index < boxes.end; ++index) {
      const Box box = boxes_[index];
      Stack<T> filters{scratch<T>(own, filters_), filter_stride_};
      for (int64_t j = columns.begin; j < columns.end; j += kPanel<T>) {
        const int64_t width = std::min<int64_t>(kPanel<T>, columns.end - j);
        const int64_t lanes = round_up(width, kLanes<T>);
        Stack<T> inputs{scratch<T>(own, inputs_), input_stride_};
        for (int64_t c = 0; c < depth_; c += block_depth_, inputs.data = inputs[kProducts]) {
          const int64_t depth = std::min(block_depth_, depth_ - c);
          if (j == columns.begin) {
            transform_tiles<Spread>(own.get<T>(1) + (group * depth_ + c) * source.channel_stride,
                                    source, window_, box, depth, scratch<T>(own, patch_), inputs);
          }
          if (!keeps_filters_ || index == boxes.begin) {
            transform_filters(own.get<T>(2),
                              group * weight_.group + j * weight_.column + c * weight_.depth, depth,
                              width, filters);
          }
          for (int i = 0; i < kProducts; ++i) {
            packed_gemm(volume(box.size), lanes, depth,
                        Matrix<T>{inputs[i], round_up(depth, kLanes<T>)}, filters[i], products[i],
                        lanes, Epilogue<T>{c ? products[i] : nullptr, lanes});
          }
          if (keeps_filters_) filters.data = filters[kProducts];
        }
        write_tiles(own, box, group * columns_ + j, width, products);
      }
    }
  }

  void transform_filters(const T* weights, int64_t origin, int64_t depth, int64_t width,
                         Stack<T> to) const {
    const int64_t lanes = round_up(width, kLanes<T>), stride = weight_.column;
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
    const int64_t channels = target.channels, addend_stride = conv_.addend_stride;
    const bool relu = conv_.activation == Activation::Relu;
    int64_t at = 0;
    for_each_point(box.size, [&](const Point& tile) {
      const int64_t first = dot(box.begin, step) + dot(tile, step);
      const int rows =
          std::min<int64_t>(kOutputs, target.size[2] - (box.begin[2] + tile[2]) * kOutputs);
      const int length =
          std::min<int64_t>(kOutputs, target.size[3] - (box.begin[3] + tile[3]) * kOutputs);
      T* out = own.get<T>(0) + first * channels + column;
      const T* addend = Epilogue<T>{own.get<T>(3), addend_stride}.from(first, column).addend;
      for (int64_t j = 0; j < width; j += kLanes<T>, at += kLanes<T>) {
        const int64_t count = std::min<int64_t>(kLanes<T>, width - j);
        transform<Combine<kOutputs>>(
            products.reader(at), [&](int y, int x, Vec<T> value) __attribute__((always_inline)) {
              if (y >= rows || x >= length) return;
              const int64_t offset = y * pixel[2] + x;
              if (addend) value += load(addend + offset * addend_stride + j, count);
              if (relu) value = value < 0 ? 0 : value;
              store(out + offset * channels + j, value, count);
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
  explicit WinogradGradientPlan(const Convolution& conv)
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
    boxes_ = Boxes(grid, window_, 64, INT64_MAX, division_.rows);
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
    const int64_t part = task % division_.rows;
    const Span boxes = share(boxes_.count(), division_.rows, part);
    task /= division_.rows;
    const Span outputs = share(conv_.outputs, division_.columns, task % division_.columns, kRows);
    task /= division_.columns;
    const int64_t group = task / panels_, c = task % panels_ * kPanel<T>;
    const int64_t width = std::min<int64_t>(kPanel<T>, conv_.inputs - c),
                  lanes = round_up(width, kLanes<T>);
    T* patch = Plan::scratch<T>(own, patch_);
    const Stack<T> x{Plan::scratch<T>(own, inputs_), input_stride_};
    const Stack<T> dy{Plan::scratch<T>(own, outputs_), output_stride_};
    const Stack<T> products{Plan::scratch<T>(own, products_), product_stride_};

    for (int64_t index = boxes.begin; index < boxes.end; ++index) {
      const Box box = boxes_[index];
      transform_tiles<Spread>(
          own.get<T>(2) + (group * conv_.inputs + c) * conv_.input.channel_stride, conv_.input,
          window_, box, width, patch, x);
      for (int64_t o = outputs.begin; o < outputs.end; o += kRows) {
        const int64_t rows = std::min(kRows, outputs.end - o), channel = group * conv_.outputs + o;
        transform_tiles<Evaluate<kOutputs>>(own.get<T>(1) + channel * conv_.output.channel_stride,
                                            conv_.output, Window{window_.step, window_.step}, box,
                                            rows, patch, dy);
        for (int i = 0; i < kProducts; ++i) {
          packed_gemm(rows, lanes, volume(box.size), Matrix<T>{dy[i], 1, round_up(rows, kLanes<T>)},
                      x[i], products[i], lanes);
        }
        T* result = this->sum_of(shared, part) + (channel * conv_.inputs + c) * kTaps;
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

bool winograd_applies(const Convolution& conv) {
  constexpr Point ones{1, 1, 1, 1};
  return conv.kernel == Point{1, 1, 3, 3} && conv.stride == ones && conv.dilation == ones;
}

bool winograd_wins(const Convolution& conv) {
  const int64_t lanes = kVectorBytes / itemsize(conv.dtype);
  if (std::min(conv.inputs, conv.outputs) < 8) return false;
  const double inputs = ceil_div(conv.inputs, lanes), outputs = ceil_div(conv.outputs, lanes);
  const double filters =
      conv.pass == Pass::InputGradient ? inputs * conv.outputs : outputs * conv.inputs;
  const double direct = filters * (5.2 * volume(conv.target().size) + 60);
  const double tiles = volume(tile_grid(conv.target()));
  return filters * (21 * tiles + kFilterCycles) + kTileCycles * tiles * (inputs + outputs) < direct;
}

PlanPtr plan_winograd(const Convolution& conv) {
  if (conv.pass == Pass::WeightGradient)
    return plan_for_float<WinogradGradientPlan>(conv.dtype, conv);
  return plan_for_float<WinogradPlan>(conv.dtype, conv);
}

}  // namespace tinyflux::cpu

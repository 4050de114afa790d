// "conv_forward", "conv_input_gradient" and "conv_weight_gradient": cuDNN's, or else our own.
#include "cuda/dnn.h"
#include "cuda/geometry.h"

namespace tinyflux::cuda::conv {

constexpr int64_t kTile = 64;

// One value for each of three spatial axes, of which the first ones may not exist.
Dims spatial(std::span<const int64_t> values, int64_t missing) {
  Dims result(3 - int(values.size()), missing);
  for (int64_t value : values) result.push_back(value);
  return result;
}

Dims spatial_shape(const Layout& x) { return spatial({x.shape.begin() + 2, x.shape.end()}, 1); }
int64_t pixels(const Layout& x) { return x.shape[0] * spatial_shape(x).product(); }

// The `Convolution` of kernels/conv.cu.
Parameters describe(const Convolution& conv) {
  Parameters result;
  for (const Value& x : {conv.x, conv.y}) {
    result.add(Parameters(x, spatial_shape(x), x.shape[1] / conv.groups, x.strides[0], x.strides[1],
                          spatial({x.strides.begin() + 2, x.strides.end()}, 0)));
  }
  return Parameters(result, spatial_shape(conv.w), conv.x.shape[0], spatial(conv.stride, 1),
                    spatial(conv.pad, 0), spatial(conv.dilation, 1));
}

void convolve(Schedule& schedule, const Convolution& conv) {
  const Value& result = conv.result();
  const Source source = Source("conv.cu")
                            .type("T", result.dtype)
                            .constant("kColumns", kTile)
                            .constant("kPass", conv.pass);
  auto tiles = [&](int64_t rows, int64_t columns) {
    return conv.groups * ceil_div(rows, kTile) * ceil_div(columns, kTile);
  };
  if (conv.pass != Convolution::kWeightGradient) {
    schedule.launch(source, "images", {tiles(pixels(result), result.shape[1] / conv.groups)},
                    describe(conv), conv.w, conv.addend, conv.addend.ndim() == 1);
    if (conv.activation) epilogue(schedule, result, result, Value::absent(), conv.activation);
    return;
  }
  const int64_t size = result.size(), depth = pixels(conv.y);
  const int64_t blocks = tiles(result.shape[0] / conv.groups, size / result.shape[0]);
  const int64_t wanted = ceil_div(4 * schedule.gpu.properties.multiprocessors, blocks);
  const int64_t share = round_up(ceil_div(depth, wanted), 2 * kTile),
                count = ceil_div(depth, share);
  const Value parts = schedule.temporary(wide(result.dtype), {count, size});
  schedule.launch(source, "weights", {blocks, count}, describe(conv), parts, size, share);
  if (conv.addend.present()) copy_unless_same(schedule, result, conv.addend);
  reduce(schedule, {result.reshaped({size})}, {parts}, {parts.dtype, "y[0] = x[0];"},
         conv.addend.present());
}

// Our kernels count pixels and coordinates in 32 bits.
bool is_modest(const Convolution& conv) {
  auto modest = [](int64_t count) { return std::abs(count) < int64_t{1} << 30; };
  for (size_t d = 0; d < conv.stride.size(); ++d) {
    if (!modest(conv.y.shape[d + 2] * conv.stride[d] + conv.w.shape[d + 2] * conv.dilation[d]) ||
        !modest(conv.pad[d])) {
      return false;
    }
  }
  return modest(pixels(conv.x)) && modest(pixels(conv.y)) && modest(conv.w.size());
}

template <Convolution::Pass pass, int X, int Y, int W>
bool schedule_convolution(Schedule& schedule, const Call& call) {
  const int64_t activation = pass == Convolution::kWeightGradient ? 0 : call.integer("activation");
  const Convolution conv{pass,
                         call[X],
                         call[Y],
                         call[W],
                         call[3],
                         call.integers("stride"),
                         call.integers("pad"),
                         call.integers("dilation"),
                         call.integer("groups"),
                         activation};
  const Value &result = conv.result(), &addend = conv.addend;
  auto agrees = [&](const Operand& x) { return !x.present() || x.dtype == result.dtype; };
  const bool is_bias = addend.ndim() == 1 && addend.is_row_major();
  const bool has_layout =
      pass == Convolution::kWeightGradient || result.shape[1] == 1 || result.strides[1] == 1;
  if (!is_float(result.dtype) || !std::ranges::all_of(call.operands, agrees) ||
      !conv.w.is_row_major() || !(is_bias || absent_or_like(addend, result)) || !is_modest(conv) ||
      !has_layout) {
    return false;
  }
  if (call[1].size() == 0 || call[2].size() == 0) {
    epilogue(schedule, result, Value::number(0), conv.broadcast_addend(), activation);
  } else {
    prefer(schedule, [&] { return dnn_steps(schedule, conv); }, [&] { convolve(schedule, conv); });
  }
  return true;
}

const Register forward("conv_forward", schedule_convolution<Convolution::kForward, 1, 0, 2>);
const Register input_gradient("conv_input_gradient",
                              schedule_convolution<Convolution::kInputGradient, 0, 1, 2>);
const Register weight_gradient("conv_weight_gradient",
                               schedule_convolution<Convolution::kWeightGradient, 2, 1, 0>);

}  // namespace tinyflux::cuda::conv

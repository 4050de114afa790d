// "max_pool", "mean_pool" and their backward passes.
#include "cuda/geometry.h"

namespace tinyflux::cuda::pool {

// An `Axis` of kernels/pool.cu.
Parameters describe_axis(const Call& call, const Layout& x, const Layout& y, int axis) {
  const int64_t inputs = x.shape[axis + 2], outputs = y.shape[axis + 2];
  const bool adaptive = call.integers("window").empty();
  auto setting = [&](const char* name) { return adaptive ? 0 : call.integers(name).at(axis); };
  const int64_t window = setting("window"), stride = setting("stride"), pad = setting("pad");
  int64_t widest = 1;
  for (int64_t o = 0; o < outputs; ++o) {
    const int64_t first = adaptive ? o * inputs / outputs : o * stride - pad;
    const int64_t last = adaptive ? ceil_div((o + 1) * inputs, outputs) : first + window;
    widest = std::max(widest, std::min(last, inputs) - std::max<int64_t>(first, 0));
  }
  return Parameters(inputs, outputs, x.strides[axis + 2], y.strides[axis + 2], window, stride, pad,
                    widest);
}

bool is_image(const Layout& x) {
  const bool modest = std::ranges::all_of(x.shape, [](int64_t n) { return n > 0 && n < 1 << 30; });
  return x.ndim() >= 3 && x.ndim() <= 5 && modest && (x.shape[1] == 1 || x.strides[1] == 1);
}

template <bool Forward, bool Max>
bool schedule_pool(Schedule& schedule, const Call& call) {
  const Value argmax = Max ? call[Forward ? 1 : 2] : Value::absent();
  const Value x = call[Forward ? 1 + Max : 0], y = call[Forward ? 0 : 1];
  if (!is_float(x.dtype) || x.dtype != y.dtype || !is_image(x) || !is_image(y)) return false;
  const DType index = argmax.present() ? argmax.dtype : DType::UInt8;
  if ((argmax.present() && !argmax.same_addressing(y)) ||
      (index != DType::UInt8 && index != DType::Int32)) {
    return false;
  }

  Parameters pooling(x.shape[0], x.shape[1], x.strides[0], y.strides[0]);
  for (int axis = x.ndim() - 5; axis < x.ndim() - 2; ++axis) {
    pooling.add(axis < 0 ? Parameters(1, 1, 0, 0, 1, 1, 0, 1) : describe_axis(call, x, y, axis));
  }
  const Source source =
      Source("pool.cu").type("T", x.dtype).type("Index", index).constant("kMax", Max);
  const Grid grid =
      one_thread_each(call[0].size() / x.shape[1] * ceil_div(x.shape[1], pack_size(x.dtype)));
  if (Forward) {
    schedule.launch(source, "forward", grid, y, argmax, x, pooling);
  } else {
    schedule.launch(source, "backward", grid, x, y, argmax, pooling);
  }
  return true;
}

const Register max_pool("max_pool", schedule_pool<true, true>);
const Register max_pool_backward("max_pool_backward", schedule_pool<false, true>);
const Register mean_pool("mean_pool", schedule_pool<true, false>);
const Register mean_pool_backward("mean_pool_backward", schedule_pool<false, false>);

}  // namespace tinyflux::cuda::pool

// Convolutions that would leave most of each vector empty, run as others that fill it.
#include "cpu/conv/plans.h"

namespace tinyflux::cpu {
namespace {

// Runs a convolution whose weight is this one's rearranged, with zeros in any other places.
template <class T>
class RewrittenPlan : public Plan {
 public:
  // Filter i of the weight is filter `places[i]` of the inner one. If `mirrored`, its taps are
  // reversed, and the images of a weight gradient change places.
  RewrittenPlan(const Convolution& inner, Planner planner, const std::vector<int64_t>& places,
                bool mirrored)
      : inner_(planner(inner)),
        places_(places),
        taps_(inner.taps),
        size_(inner.weight_size()),
        gradient_(inner.pass == Pass::WeightGradient),
        mirrored_(mirrored) {
    variant = inner_->variant;
    reserve<char>(inner_->workspace);
    weight_ = reserve<T>(size_);
  }

  void run(const Launch& launch) const override {
    T* weight = scratch<T>(launch, weight_);
    void* const* data = launch.data;
    if (!gradient_) {
      std::fill_n(weight, size_, T(0));
      for_each_weight([&](int64_t own, int64_t inner) { weight[inner] = launch.get<T>(2)[own]; });
      void* operands[] = {data[0], data[1], weight, data[3]};
      return inner_->run({operands, launch.workspace, nullptr});
    }
    void* operands[] = {weight, data[mirrored_ ? 2 : 1], data[mirrored_ ? 1 : 2], nullptr};
    inner_->run({operands, launch.workspace, nullptr});
    T* result = launch.get<T>(0);
    for_each_weight([&](int64_t own, int64_t inner) {
      result[own] = data[3] ? result[own] + weight[inner] : weight[inner];
    });
  }

 private:
  template <class Body>
  void for_each_weight(Body body) const {
    int64_t own = 0;
    for (int64_t place : places_) {
      for (int64_t t = 0; t < taps_; ++t)
        body(own++, place * taps_ + (mirrored_ ? taps_ - 1 - t : t));
    }
  }

  const PlanPtr inner_;
  const std::vector<int64_t> places_;
  const int64_t taps_, size_;
  const bool gradient_, mirrored_;
  size_t weight_;
};

template <class Place>
PlanPtr rewrite(const Convolution& conv, const Convolution& inner, Planner planner, bool mirrored,
                Place place) {
  std::vector<int64_t> places;
  for_each_point({1, conv.groups, conv.outputs, conv.inputs},
                 [&](const Point& at) { places.push_back(place(at[1], at[2], at[3])); });
  return plan_for_float<RewrittenPlan>(conv.dtype, inner, planner, places, mirrored);
}

}  // namespace

PlanPtr plan_merged(const Convolution& conv, int64_t count, Planner planner) {
  Convolution inner = conv;
  inner.groups /= count, inner.inputs *= count, inner.outputs *= count;
  return rewrite(conv, inner, planner, false, [&](int64_t group, int64_t o, int64_t i) {
    return (group * conv.outputs + o) * inner.inputs + group % count * conv.inputs + i;
  });
}

PlanPtr plan_mirrored(const Convolution& conv, Planner planner) {
  Convolution inner = conv;
  std::swap(inner.input, inner.output);
  std::swap(inner.inputs, inner.outputs);
  for (int i = 0; i < kAxes; ++i)
    inner.pad[i] = (conv.kernel[i] - 1) * conv.dilation[i] - conv.pad[i];
  return rewrite(conv, inner, planner, true, [&](int64_t group, int64_t o, int64_t i) {
    return (group * conv.inputs + i) * conv.outputs + o;
  });
}

}  // namespace tinyflux::cpu

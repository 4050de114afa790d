// The loops over every operand of a recording, which the compiler's passes share.
#include "bindings/recording.h"

#include <unordered_map>

namespace tinyflux::bindings {
namespace {

PyTypeObject* accesses_type;

// When steps touch each buffer, and where.
struct Accesses : Native {
  struct Access {
    int64_t time;
    Span span;
    Span onwards;  // covers this and all later ones
  };

  std::span<const Access> of(PyObject* buffer) const {
    auto found = by_buffer.find(to_integer(buffer));
    return found == by_buffer.end() ? std::span<const Access>() : found->second;
  }

  std::unordered_map<int64_t, std::vector<Access>> by_buffer;
  std::vector<int64_t> host_steps;
};

bool overlap(Span a, Span b) { return a.begin < b.end && b.begin < a.end; }

Span hull(Span a, Span b) {
  if (a.begin == a.end || b.begin == b.end) return a.begin == a.end ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

py::object index_accesses(PyObject&, Arguments args) {
  static const Name access("access");
  py::object result = instantiate<Accesses>(accesses_type);
  auto& self = *static_cast<Accesses*>(result.ptr());
  const auto wanted = py::cast<std::string>(args[1]);
  Arguments steps = items_of(args[0]);
  for (int64_t time = 0; time < std::ssize(steps); ++time) {
    Arguments step = items_of(steps[time]), operands = items_of(step[1]);
    if (PyTuple_Check(step[0])) self.host_steps.push_back(time);
    const auto letters = access.of(step[0]).cast<std::string>();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!PyTuple_Check(operands[i]) || wanted.find(letters.at(i)) == wanted.npos) continue;
      RecordedView view(operands[i]);
      self.by_buffer[to_integer(view.buffer())].push_back({time, view.span()});
    }
  }
  for (auto& [buffer, accesses] : self.by_buffer) {
    Span onwards;
    for (auto it = accesses.rbegin(); it != accesses.rend(); ++it)
      it->onwards = onwards = hull(onwards, it->span);
  }
  return result;
}

py::object count(Accesses& self, Arguments args) { return py::int_(self.of(args[0]).size()); }

py::object times(Accesses& self, Arguments args) {
  py::list result;
  for (const auto& access : self.of(args[0])) result.append(access.time);
  return result;
}

py::object span(Accesses& self, Arguments args) {
  auto accesses = self.of(args[0]);
  Span all = accesses.empty() ? Span{} : accesses.front().onwards;
  return py::make_tuple(all.begin, all.end);
}

py::object lifetimes(Accesses& self, Arguments) {
  py::dict result;
  for (const auto& [buffer, accesses] : self.by_buffer)
    result[py::int_(buffer)] = py::make_tuple(accesses.front().time, accesses.back().time);
  return result;
}

py::object touches(Accesses& self, Arguments args) {
  constexpr ptrdiff_t kScanned = 64;
  RecordedView view(args[0]);
  const Span span = view.span();
  const int64_t after = to_integer(args[1]), until = to_integer(args[2]);
  auto host_step = std::ranges::upper_bound(self.host_steps, after);
  if (host_step != self.host_steps.end() && *host_step <= until) return py::bool_(true);

  auto accesses = self.of(view.buffer());
  auto first = std::ranges::upper_bound(accesses, after, {}, &Accesses::Access::time);
  auto last = std::ranges::upper_bound(first, accesses.end(), until, {}, &Accesses::Access::time);
  // Exact for a buffer that is filled in order, and never quadratic.
  if (last - first > kScanned) return py::bool_(overlap(first->onwards, span));
  return py::bool_(std::any_of(first, last, [&](auto& a) { return overlap(a.span, span); }));
}

py::object as_views(PyObject&, Arguments args) {
  Arguments operands = items_of(args[0]);
  auto* view_type = reinterpret_cast<PyTypeObject*>(args[1]);
  if (!PyType_Check(args[1]) || !PyType_IsSubtype(view_type, &PyTuple_Type))
    throw py::type_error("expected a type of tuple");
  py::tuple result(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    py::object item = borrow(operands[i]);
    if (const ArrayObject* x = as_array(operands[i])) {
      Span span = x->span();
      py::object parts[] = {borrow(x->id),
                            py::int_(x->offset),
                            to_tuple(x->layout.shape),
                            to_tuple(x->layout.strides),
                            py::int_(span.begin),
                            py::int_(span.end)};
      item = steal(view_type->tp_alloc(view_type, std::size(parts)));
      for (size_t k = 0; k < std::size(parts); ++k)
        PyTuple_SET_ITEM(item.ptr(), k, parts[k].release().ptr());
    }
    PyTuple_SET_ITEM(result.ptr(), i, item.release().ptr());
  }
  return result;
}

}  // namespace

void bind_recording(py::module_& module) {
  static PyMethodDef functions[] = {method<PyObject, index_accesses, 2>("index_accesses"),
                                    method<PyObject, as_views, 2>("as_views"),
                                    {}};
  add_functions(module, functions);
  static PyMethodDef methods[] = {
      method<Accesses, count, 1>("count"),     method<Accesses, times, 1>("times"),
      method<Accesses, span, 1>("span"),       method<Accesses, lifetimes, 0>("lifetimes"),
      method<Accesses, touches, 3>("touches"), {}};
  static PyMemberDef members[] = {{}};
  accesses_type = add_native_type<Accesses>(module, "tinyflux._C.Accesses", methods, members);
}

}  // namespace tinyflux::bindings

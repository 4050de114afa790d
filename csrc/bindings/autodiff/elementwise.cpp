// The methods of an elementwise op that only look things up in the tables that Python builds.
#include "bindings/autodiff/autodiff.h"
#include "bindings/launch.h"

namespace tinyflux::bindings {

PyTypeObject* map_type;

namespace {

struct Map : Native {
  py::object kernels;  // by signature
  py::object saved;    // by which arguments are active
  Py_ssize_t arity = 0;
};

py::object run(Map& self, Arguments args) {
  py::object result = launch_map(self.kernels, items_of(args[0]), args[1]);
  if (ArrayObject& y = to_array(result); args[1] == Py_None && y.layout.ndim() == 0)
    y.scalar = !hooks.identity.is(self);  // As in NumPy, where a copy is an array.
  return result;
}

// Tensors and floats need neither converting nor checking.
PyObject* call_map(PyObject* self, PyObject* args, PyObject* options) {
  static const Name general("_call");
  return for_python([&] {
    auto is_ready = [](PyObject* x) { return as_array(x) || PyFloat_CheckExact(x); };
    if (!options && PyTuple_GET_SIZE(args) == static_cast<Map*>(self)->arity &&
        std::ranges::all_of(items_of(args), is_ready)) {
      return apply(self, args);
    }
    return steal(PyObject_Call(general.of(self).ptr(), args, options));
  });
}

py::object saves(Map& self, Arguments args) {
  return steal(PyObject_GetItem(self.saved.ptr(), args[0]));
}

// Each rule is None, or an op with the positions of its inputs among the values followed by `dy`.
py::object pullback(Map& self, Arguments args) {
  static const Name gradients("_gradients"), deliver("deliver");
  PyObject* dy = args[0];
  Arguments values = items_of(args[1]), active = items_of(args[2]);
  py::object rules = gradients.of(self);
  py::list result(items_of(rules).size());
  for (size_t i = 0; i < result.size(); ++i) {
    PyObject* rule = items_of(rules)[i];
    py::object gradient = py::none();
    if (active[i] == Py_True && rule != Py_None) {
      PyObject* op = items_of(rule)[0];
      Arguments positions = items_of(items_of(rule)[1]);
      py::tuple inputs(positions.size());
      for (size_t k = 0; k < positions.size(); ++k) {
        size_t position = to_integer(positions[k]);
        PyTuple_SET_ITEM(inputs.ptr(), k,
                         Py_NewRef(position < values.size() ? values[position] : dy));
      }
      gradient = op == hooks.identity.ptr()
                     ? borrow(dy)
                     : steal(PyMethod_New(deliver.of(op).ptr(), inputs.ptr()));
    }
    PyList_SET_ITEM(result.ptr(), i, gradient.release().ptr());
  }
  return result;
}

py::object deliver_result(Map& self, Arguments args) {
  static const Name summed("_deliver_summed"), accumulating("_accumulating");
  py::handle inputs = args[0], target = args[1];
  if (!(to_array(items_of(inputs).back()).layout.shape == to_array(target).layout.shape)) {
    summed.call(self, inputs, target, args[2]);
  } else if (PyObject_IsTrue(args[2])) {
    apply(accumulating.of(self), steal(PySequence_Concat(inputs.ptr(), pack(target).ptr())),
          target);
  } else {
    apply(self, inputs, target);
  }
  return py::none();
}

}  // namespace

void bind_elementwise(py::module_& module) {
  static PyMethodDef methods[] = {method<Map, run, 2>("run"),
                                  method<Map, saves, 1>("saves"),
                                  method<Map, pullback, 3>("pullback"),
                                  method<Map, deliver_result, 3>("deliver"),
                                  {}};
  static PyMemberDef members[] = {{"_kernels", T_OBJECT_EX, offsetof(Map, kernels), 0},
                                  {"_saved", T_OBJECT_EX, offsetof(Map, saved), 0},
                                  {"arity", T_PYSSIZET, offsetof(Map, arity), 0},
                                  {}};
  map_type = add_native_type<Map>(module, "tinyflux._C.Map", methods, members, nullptr,
                                  {Py_tp_call, reinterpret_cast<void*>(call_map)});
}

}  // namespace tinyflux::bindings

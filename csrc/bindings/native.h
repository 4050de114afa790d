// Python types whose instances are C++ objects, and quick calls from C++ into Python.
#pragma once

#include "bindings/python.h"

#include <structmember.h>

#pragma GCC diagnostic ignored "-Winvalid-offsetof"

namespace tinyflux::bindings {

struct Native : PyObject {
  operator py::handle() { return static_cast<PyObject*>(this); }
};

// For a `T` that derives from `Native`.
template <class T>
py::object instantiate(PyTypeObject* type) {
  PyObject* memory = steal(type->tp_alloc(type, 0)).release().ptr();
  const PyObject header = *memory;
  T* self = new (memory) T;
  *static_cast<PyObject*>(self) = header;
  return steal(self);
}

// Adds a type that Python can subclass. Its constructor ignores its arguments.
template <class T>
PyTypeObject* add_native_type(py::module_& module, const char* name, PyMethodDef* methods,
                              PyMemberDef* members, PyTypeObject* base = nullptr,
                              PyType_Slot extra = {}) {
  newfunc create = [](PyTypeObject* type, PyObject*, PyObject*) {
    return for_python([&] { return instantiate<T>(type); });
  };
  destructor destroy = [](PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    static_cast<T*>(self)->~T();
    type->tp_free(self);
    Py_DECREF(type);
  };
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                         {Py_tp_methods, methods},
                         {Py_tp_members, members},
                         extra,
                         {}};
  PyType_Spec spec{name, sizeof(T), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return add_type(module, std::strrchr(name, '.') + 1, spec, base);
}

// An attribute's name, for a static variable.
class Name {
 public:
  explicit Name(const char* text) : string_(PyUnicode_InternFromString(text)) {}

  py::object of(py::handle self) const { return steal(PyObject_GetAttr(self.ptr(), string_)); }

  template <class... Args>
  py::object call(py::handle self, Args&&... args) const {
    PyObject* stack[] = {self.ptr(), py::handle(args).ptr()...};
    return steal(PyObject_VectorcallMethod(string_, stack, std::size(stack), nullptr));
  }

 private:
  PyObject* string_;
};

template <class... Args>
py::object call(py::handle function, Args&&... args) {
  PyObject* stack[] = {py::handle(args).ptr()...};
  return steal(PyObject_Vectorcall(function.ptr(), stack, std::size(stack), nullptr));
}

template <class... Items>
py::object pack(Items&&... items) {
  return steal(PyTuple_Pack(sizeof...(items), py::handle(items).ptr()...));
}

// For one of a tape's many tuples, which the garbage collector would search again and again.
inline py::object untracked(py::object tuple) {
  if (PyObject_GC_IsTracked(tuple.ptr())) PyObject_GC_UnTrack(tuple.ptr());
  return tuple;
}

inline py::handle truth(bool value) { return value ? Py_True : Py_False; }

// The items of a tuple or a list, which must not change meanwhile.
inline Arguments items_of(py::handle sequence) {
  PyObject* object = sequence.ptr();
  if (!PyTuple_Check(object) && !PyList_Check(object)) {
    throw py::type_error(std::string("expected a tuple or a list, but got ") +
                         Py_TYPE(object)->tp_name);
  }
  return {PySequence_Fast_ITEMS(object), size_t(PySequence_Fast_GET_SIZE(object))};
}

// What Python supplies as it is imported, with `_C.provide`.
struct Hooks {
  py::handle identity;             // the op that copies
  py::handle fills;                // the op that fills, for each dtype
  py::handle apply_among_threads;  // (level, op, args, out), if another thread may have a level
  py::handle launch_failed;        // (), on a thread that has an observer
  py::handle log_overwritten;      // (journal, target, indices, axes)
  py::handle add_repeating;        // (shadows, place, gradient)
  py::handle getitem;              // (x, key), for a key that is not basic
  py::handle setitem;              // (x, key, value), if either has to be converted
};
inline Hooks hooks;

}  // namespace tinyflux::bindings

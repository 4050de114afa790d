// The bookkeeping of differentiation that every op pays for. The rules, and whatever is rare, are
// in tinyflux/core, whose modules of the same names explain the design.
#pragma once

#include <unordered_map>

#include "bindings/native.h"
#include "bindings/objects.h"

namespace tinyflux::bindings {

// levels.cpp

struct Level : Native {
  py::object outer = py::none();
  py::dict active;
  py::set nodes;
  int depth = 0;
  bool nested = false;
  py::object token;  // restores the innermost level on exit

  bool is_active(PyObject* value) const;
  py::object pass_outwards(py::handle op, py::handle args, py::handle out) const;
};

py::object innermost_level();
py::object apply(py::handle op, py::handle args, py::handle out = Py_None);

// While it lives, only `level` and those outside it see ops.
class SeenFrom {
 public:
  explicit SeenFrom(py::handle level);
  ~SeenFrom();

 private:
  py::object token_;
};

// copying.cpp

py::object assign(py::handle target, py::handle value);
py::object zero(py::handle target);
py::object copy(py::handle x);
py::object cast(py::handle x, DType dtype);
void deliver(py::handle derivative, py::handle target, bool accumulate);

// journal.cpp

// A tuple of a view of the values of `x`, its journal, and the length of the log.
py::object save(py::handle x, py::handle outer, bool apart);

// The saved values, if no log has to be undone to get them; otherwise null.
py::object restore_unlogged(py::handle saved);

// shadows.cpp

class Shadows : public Native {
 public:
  void supply(const PlaceObject& place, py::handle memory, bool holds_gradient);
  void add(const PlaceObject& place, py::handle gradient);

  // These two give the gradient at `place`, or None for zero.
  py::object release(const PlaceObject& place);  // and drop its storage's shadow
  py::object take(const PlaceObject& place);     // and make it zero there
  void clear(const PlaceObject& place);

  bool holds(const PlaceObject& place) const;
  py::object writable(const PlaceObject& place);
  py::object result(const PlaceObject& place);

 private:
  struct Shadow {
    py::object buffer;        // covers the shadow's storage, and is referred to only here; or null
    py::object supplied;      // memory of the user's that is to serve; or null
    bool is_private = false;  // known to be safe to add into
  };

  bool can_drop(const PlaceObject& place) const;
  py::object own(const PlaceObject& place, DType dtype);

  std::unordered_map<int64_t, Shadow> shadows_;  // by storage id
};

Shadows& to_shadows(PyObject* object);

PyTypeObject* bind_levels(py::module_& module);
void bind_copying(py::module_& module);
void bind_elementwise(py::module_& module);
void bind_journal(py::module_& module);
void bind_products(py::module_& module);
void bind_shadows(py::module_& module);
void bind_tape(py::module_& module, PyTypeObject* level_type);

}  // namespace tinyflux::bindings

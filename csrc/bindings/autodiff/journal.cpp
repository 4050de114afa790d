#include "bindings/autodiff/autodiff.h"
#include "bindings/launch.h"

namespace tinyflux::bindings {
namespace {

PyTypeObject* journal_type;

// What a log entry is charged beyond its elements, for the objects that hold it.
constexpr int64_t kEntryOverhead = 64;

struct Journal : Native {
  ~Journal() {
    if (weak_references) PyObject_ClearWeakRefs(this);
  }

  void cover(Span span) {
    if (span.begin == span.end) return;
    range = range.begin == range.end
                ? span
                : Span{std::min(range.begin, span.begin), std::max(range.end, span.end)};
  }

  void seal(StorageObject& storage) {
    static const Name run("run");
    py::object values = new_view(&storage, {storage.storage.dtype, {range.end - range.begin}, {1}},
                                 range.begin, false);
    snapshot = nested ? copy(values) : run.call(hooks.identity, pack(values), Py_None);
    Py_CLEAR(storage.journal);
  }

  void before_write(ArrayObject& target, py::handle indices, py::handle axes) {
    Span span = target.span();
    if (span.end <= range.begin || span.begin >= range.end) return;
    Arguments index = items_of(indices);
    int64_t size = index.empty() ? 1 : to_array(index[0]).layout.size();
    for (int axis = int(index.size()); axis < target.layout.ndim(); ++axis)
      size *= target.layout.shape[axis];
    if (logged + size + kEntryOverhead >= range.end - range.begin) return seal(*target.base);
    call(hooks.log_overwritten, *this, borrow(&target), indices, axes);
    logged += size + kEntryOverhead;
    cover(span);
  }

  Span range;
  py::list log;
  int64_t logged = 0;
  py::object snapshot = py::none();
  bool nested = false;
  PyObject* weak_references = nullptr;
};

// The storage's journal, or None.
py::object journal_of(StorageObject& storage) {
  if (!storage.journal) return py::none();
  py::object journal = steal(PyObject_CallNoArgs(storage.journal));
  if (journal.is_none()) Py_CLEAR(storage.journal);
  return journal;
}

Journal& as_journal(py::handle object) { return *static_cast<Journal*>(object.ptr()); }

py::object before_update(PyObject&, Arguments args) {
  ArrayObject& target = to_array(args[0]);
  if (py::object journal = journal_of(*target.base); !journal.is_none()) {
    as_journal(journal).before_write(target, args[1], args[2]);
  }
  return py::none();
}

py::object seal(PyObject&, Arguments args) {
  if (Py_TYPE(args[0]) != storage_type) throw py::type_error("expected a storage");
  auto& storage = *reinterpret_cast<StorageObject*>(args[0]);
  if (py::object journal = journal_of(storage); !journal.is_none())
    as_journal(journal).seal(storage);
  return py::none();
}

py::object save_function(PyObject&, Arguments args) {
  return save(args[0], args[1], args[2] == Py_True);
}

py::object restore_function(PyObject&, Arguments args) {
  py::object values = restore_unlogged(args[0]);
  return values ? values : py::none();
}

}  // namespace

void announce_write(ArrayObject& array) {
  if (py::object journal = journal_of(*array.base); !journal.is_none()) {
    as_journal(journal).before_write(array, py::tuple(), py::tuple());
  }
}

py::object save(py::handle x, py::handle outer, bool apart) {
  py::object view = borrow(x.ptr());
  if (apart || to_array(x).base->aliases) {  // Another library could write to it unannounced.
    SeenFrom scope(outer);
    view = copy(x);
  }
  const ArrayObject& array = to_array(view);
  py::object journal = journal_of(*array.base);
  if (journal.is_none()) {
    py::object made = instantiate<Journal>(journal_type);
    py::object reference = steal(PyWeakref_NewRef(made.ptr(), nullptr));
    // Allocating can run the garbage collector, and with it another thread.
    if ((journal = journal_of(*array.base)).is_none()) {
      array.base->journal = reference.release().ptr();
      journal = made;
    }
  }
  Journal& own = as_journal(journal);
  own.cover(array.span());
  own.nested |= !outer.is_none();
  return untracked(pack(view, journal, py::int_(own.log.size())));
}

py::object restore_unlogged(py::handle saved) {
  Arguments parts = items_of(saved);
  const Journal& journal = as_journal(parts[1]);
  if (size_t(to_integer(parts[2])) != journal.log.size()) return {};
  if (journal.snapshot.is_none()) return borrow(parts[0]);
  const ArrayObject& x = to_array(parts[0]);
  return new_view(to_array(journal.snapshot).base, x.layout, x.offset - journal.range.begin, false);
}

void bind_journal(py::module_& module) {
  static PyMethodDef functions[] = {method<PyObject, before_update, 3>("before_update"),
                                    method<PyObject, seal, 1>("seal"),
                                    method<PyObject, save_function, 3>("save"),
                                    method<PyObject, restore_function, 1>("restore_unlogged"),
                                    {}};
  add_functions(module, functions);
  static PyMethodDef methods[] = {{}};
  static PyMemberDef members[] = {
      {"begin", T_LONGLONG, offsetof(Journal, range.begin), READONLY},
      {"end", T_LONGLONG, offsetof(Journal, range.end), READONLY},
      {"log", T_OBJECT_EX, offsetof(Journal, log), READONLY},
      {"snapshot", T_OBJECT_EX, offsetof(Journal, snapshot), READONLY},
      {"nested", T_BOOL, offsetof(Journal, nested), READONLY},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(Journal, weak_references), READONLY},
      {}};
  journal_type = add_native_type<Journal>(module, "tinyflux._C.Journal", methods, members);
}

}  // namespace tinyflux::bindings

// The inner loops of a walk over a tree of Python objects, such as a model's modules.
//
// They remember nothing from call to call. The caller names the attributes to read.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <unordered_set>
#include <vector>

namespace slurmft {

namespace py = pybind11;

// Calls `visit` with each item of a mapping, in its order, unless the value is None.
template <class Visit>
void each_item(py::handle mapping, const Visit& visit) {
  // An OrderedDict's order is not that of its table, which matters only from two items on.
  PyObject* const table = mapping.ptr();
  if (PyDict_CheckExact(table) || (PyODict_CheckExact(table) && PyDict_GET_SIZE(table) < 2)) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(table, &at, &name, &value);) {
      if (value == Py_None) continue;
      visit(py::reinterpret_borrow<py::object>(name), py::reinterpret_borrow<py::object>(value));
    }
  } else {
    static const py::handle items = PyUnicode_InternFromString("items");
    for (const py::handle item : mapping.attr(items)()) {
      const auto [name, value] = item.cast<std::pair<py::object, py::object>>();
      if (!value.is_none()) visit(name, value);
    }
  }
}

// Values in the order of their finding, each with its name and the number of its owner.
struct Found {
  void add(py::handle value, py::handle name, uint32_t owner) {
    values.append(value);
    names.append(name);
    owners.push_back(owner);
  }
  py::tuple result() const {
    const py::bytes packed(reinterpret_cast<const char*>(owners.data()), 4 * owners.size());
    return py::make_tuple(values, py::make_tuple(py::tuple(names), packed));
  }

  py::list values, names;
  std::vector<uint32_t> owners;
};

inline py::tuple entries(const py::list& owners, const py::str& attribute) {
  Found found;
  for (uint32_t number = 0; number < owners.size(); ++number) {
    const py::object mapping = owners[number].attr(attribute);
    each_item(mapping, [&](py::handle name, py::handle value) { found.add(value, name, number); });
  }
  return found.result();
}

inline py::tuple descendants(const py::object& root, const py::str& attribute, bool once) {
  Found found;
  std::unordered_set<PyObject*> seen;
  const auto visit = [&](auto& self, py::handle node, py::handle name, uint32_t parent) -> void {
    if (once && !seen.insert(node.ptr()).second) return;
    if (Py_EnterRecursiveCall(" in a tree")) throw py::error_already_set();
    struct Leave {
      ~Leave() { Py_LeaveRecursiveCall(); }
    } leave;
    const uint32_t number = found.owners.size();
    found.add(node, name, parent);
    const py::object children = node.attr(attribute);
    each_item(children, [&](py::handle key, py::handle child) { self(self, child, key, number); });
  };
  visit(visit, root, py::str(""), 0);
  return found.result();
}

inline py::list unwrap(const py::list& items, const py::object& kind, const py::str& attribute,
                       bool keep_others) {
  py::list found;
  for (const py::handle item : items) {
    if (reinterpret_cast<PyObject*>(Py_TYPE(item.ptr())) == kind.ptr()) {
      found.append(item.attr(attribute));
    } else {
      found.append(keep_others ? item : py::handle(Py_None));
    }
  }
  return found;
}

}  // namespace slurmft

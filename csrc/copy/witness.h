// Records what was read from a graph of Python objects, and tells later whether all of it holds.
//
// It keeps no tensor or container alive, since that would keep a GPU's memory in use. It has only
// their addresses, and follows one only after it has just found the same in a living object.
// Another object may have come to lie there, but then every fact is checked of that one too.
#pragma once

#include <pybind11/pybind11.h>
#include <structmember.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <unordered_map>
#include <vector>

#include "copy/tensors.h"

namespace slurmft {

namespace py = pybind11;

class Witness {
 public:
  void start(const py::list& roots) {
    require_open();
    stages_.push_back(facts_.size());
    record(Kind::kRoots, roots, 0, py::none());
  }

  void attributes(const py::list& owners, const py::str& name) {
    for (const py::handle owner : owners) {
      record(Kind::kAttribute, owner, describe(owner), name);
      facts_.back().slot = slot_of(owner, name);
    }
  }

  void lookups(const py::list& dicts, const py::tuple& names) {
    for (const py::handle dict : dicts) {
      if (!PyDict_CheckExact(dict.ptr())) throw py::key_error("only a dict can be looked into");
      record(Kind::kLookups, dict, describe(dict), names);
    }
  }

  void items(const py::list& containers, const py::object& loose) {
    for (const py::handle container : containers) {
      record(Kind::kItems, container, describe(container), loose);
    }
  }

  void tensors(const py::list& tensors, const py::type& kind) {
    viewer_.emplace(kind);
    kept_.append(kind);
    for (const py::handle item : tensors) {
      const uint32_t subject = describe(item), first = words_.size();
      DlTensor tensor{};
      if (!viewer_->view(item, tensor)) throw py::key_error("a tensor cannot be described");
      each_word(tensor, [&](int64_t word) { words_.push_back(word); });
      facts_.push_back({Kind::kTensor, subject, first, uint32_t(words_.size() - first),
                        uint32_t(nodes_.size()), nullptr, 0});
    }
  }

  // A tensor's native object begins with a head, and then pointers to its storage, its version and
  // so on. If that is ever otherwise, the check is slower and no less right.
  void prefetch_native(py::handle tensor, uintptr_t address) {
    const auto* words = reinterpret_cast<const uintptr_t*>(tensor.ptr());
    const auto* end = words + Py_TYPE(tensor.ptr())->tp_basicsize / sizeof address;
    if (!address || facts_.empty() || std::find(words, end, address) == end) return;
    Fact& fact = facts_.back();
    fact.native = reinterpret_cast<const void*>(address);
    std::memcpy(&fact.parts, static_cast<const char*>(fact.native) + kNativeHeadBytes,
                sizeof fact.parts);
  }

  std::vector<uint32_t> numbers(const py::list& objects) const {
    std::vector<uint32_t> found;
    for (const py::handle object : objects) found.push_back(number(object));
    return found;
  }

  // An object of which no fact is known counts by its identity alone, so it must stay alive.
  void close() {
    for (size_t node = 0; node < recorded_.size(); ++node) {
      if (!is_described_[node]) kept_.append(recorded_[node]);
    }
    is_closed_ = true;
    numbers_ = {};
    recorded_ = {};
  }

  bool holds(size_t stage, const py::list& roots, const py::list& found) {
    if (!is_closed_ || stage >= stages_.size()) throw py::value_error("no such stage is complete");
    const size_t first = stages_[stage];
    const size_t end = stage + 1 < stages_.size() ? stages_[stage + 1] : facts_.size();
    size_t known = first ? facts_[first - 1].nodes_end : 0;
    if (found.size() != known) throw py::value_error("the stages must be checked in order");
    std::vector<py::object> scratch;
    for (size_t at = first; at < end; ++at) {
      Fact& fact = facts_[at];
      if (at + 2 * kAhead < end) slurmft::prefetch(&facts_[at + 2 * kAhead], sizeof fact);
      if (at + kAhead < end) prefetch(facts_[at + kAhead]);
      PyObject* const subject =
          at == first ? roots.ptr() : PyList_GetItem(found.ptr(), fact.subject);
      if (!subject) throw py::error_already_set();
      if (at != first && Py_TYPE(subject) != nodes_[fact.subject].type) return false;
      if (!check(fact, subject, scratch)) return false;
      for (; known < fact.nodes_end; ++known) {
        if (known + kAhead < nodes_.size()) __builtin_prefetch(nodes_[known + kAhead].address, 1);
        if (Py_TYPE(nodes_[known].address) != nodes_[known].type) return false;
        if (PyList_Append(found.ptr(), nodes_[known].address)) throw py::error_already_set();
      }
    }
    return true;
  }

 private:
  enum class Kind : uint8_t { kRoots, kAttribute, kLookups, kItems, kTensor };
  static constexpr size_t kAhead = 16;
  static constexpr size_t kNativeBytes = 256, kNativeHeadBytes = 16;
  static constexpr int64_t kLoose = 1;  // marks a word as the address of a value's type

  struct Node {
    PyObject* address;
    PyTypeObject* type;
  };

  struct Fact {
    Kind kind;
    uint32_t subject, first_word, word_count;
    uint32_t nodes_end;  // the nodes that it and the earlier facts have found
    PyObject* names;
    uint64_t version;              // of a dict, when the fact last held, or 0
    Py_ssize_t slot = 0;           // the place of an attribute that is in `__slots__`
    const void* native = nullptr;  // This and what it points to are only ever prefetched.
    std::array<const void*, 4> parts{};
  };

  // Nearly all the time goes in waiting for memory. A stale address does no harm here.
  // The compiler would drop a call of it, as having no effect.
  __attribute__((always_inline)) void prefetch(const Fact& fact) const {
    // An object's dict is found just before it, and a dict's version just after its head.
    slurmft::prefetch(reinterpret_cast<char*>(nodes_[fact.subject].address) - 32, 65);
    if (fact.slot)
      __builtin_prefetch(reinterpret_cast<char*>(nodes_[fact.subject].address) + fact.slot);
    if (!fact.native) return;
    slurmft::prefetch(fact.native, kNativeBytes);
    for (const void* part : fact.parts) {
      if (part) slurmft::prefetch(part, 65);
    }
  }

  // Where objects of this class keep an attribute, or 0 unless it is plainly one of `__slots__`.
  static Py_ssize_t slot_of(py::handle owner, const py::str& name) {
    const py::object found = py::getattr(py::type::of(owner), name, py::none());
    if (Py_TYPE(found.ptr()) != &PyMemberDescr_Type) return 0;
    if (Py_TYPE(owner.ptr())->tp_getattro != PyObject_GenericGetAttr) return 0;
    if (!PyObject_TypeCheck(owner.ptr(), PyDescr_TYPE(found.ptr()))) return 0;
    const PyMemberDef* member = reinterpret_cast<PyMemberDescrObject*>(found.ptr())->d_member;
    return member->type == T_OBJECT_EX ? member->offset : 0;
  }

  static int64_t word_of(const void* address) { return reinterpret_cast<intptr_t>(address); }

  // Python 3.11 gives a dict a new number at each change. An OrderedDict's order is kept apart.
  static uint64_t version_of([[maybe_unused]] PyObject* object) {
#if PY_VERSION_HEX < 0x030C0000
    if (has_table_order(object)) return reinterpret_cast<PyDictObject*>(object)->ma_version_tag;
#endif
    return 0;
  }

  static bool has_table_order(PyObject* object) {
    if (PyODict_CheckExact(object)) return PyDict_GET_SIZE(object) < 2;
    return PyDict_Check(object) && Py_TYPE(object)->tp_iter == PyDict_Type.tp_iter;
  }

  // Calls `visit(name, value)` with what a fact is about. A name may be null, and so may a missing
  // value. What was made for the occasion is put in `scratch`.
  template <class Visit>
  static void read(Kind kind, PyObject* subject, PyObject* names, std::vector<py::object>& scratch,
                   const Visit& visit) {
    const auto hold = [&](PyObject* made) {
      if (!made) throw py::error_already_set();
      return scratch.emplace_back(py::reinterpret_steal<py::object>(made)).ptr();
    };
    scratch.clear();
    if (kind == Kind::kAttribute) {
      PyObject* const value = PyObject_GetAttr(subject, names);
      const bool is_missing = !value && PyErr_ExceptionMatches(PyExc_AttributeError);
      if (is_missing) PyErr_Clear();
      visit(nullptr, is_missing ? nullptr : hold(value));
    } else if (kind == Kind::kLookups) {
      for (const py::handle name : py::handle(names))
        visit(nullptr, PyDict_GetItem(subject, name.ptr()));
    } else if (has_table_order(subject)) {
      PyObject *name, *value;
      for (Py_ssize_t at = 0; PyDict_Next(subject, &at, &name, &value);) visit(name, value);
    } else if (PyODict_CheckExact(subject)) {
      for (const py::handle pair : py::handle(hold(PyMapping_Items(subject)))) {
        visit(PyTuple_GET_ITEM(pair.ptr(), 0), PyTuple_GET_ITEM(pair.ptr(), 1));
      }
    } else {
      PyObject* const items = hold(PySequence_Fast(subject, "it is no container"));
      for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(items); ++at) {
        visit(nullptr, PySequence_Fast_GET_ITEM(items, at));
      }
    }
  }

  bool check(Fact& fact, PyObject* subject, std::vector<py::object>& scratch) const {
    const int64_t *next = words_.data() + fact.first_word, *const end = next + fact.word_count;
    bool is_same = true;
    const auto expect = [&](int64_t word) { is_same &= next != end && *next++ == word; };
    if (fact.kind == Kind::kTensor) {
      DlTensor tensor{};
      if (!viewer_->view(subject, tensor)) return false;
      each_word(tensor, expect);
      return is_same && next == end;
    }
    if (fact.slot) {
      return *next ==
             word_of(*reinterpret_cast<PyObject**>(reinterpret_cast<char*>(subject) + fact.slot));
    }
    const uint64_t version = fact.kind == Kind::kAttribute ? 0 : version_of(subject);
    if (version && version == fact.version) return true;
    read(fact.kind, subject, fact.names, scratch, [&](PyObject* name, PyObject* value) {
      if (name) expect(word_of(name));
      const bool is_loose = value && next != end && *next & kLoose;
      expect(is_loose ? word_of(Py_TYPE(value)) | kLoose : word_of(value));
    });
    if (!is_same || next != end) return false;
    // A dict that is written with what it had, as FSDP2 does, is read again at the next check.
    if (version && fact.version) fact.native = reinterpret_cast<PyDictObject*>(subject)->ma_keys;
    fact.version = version;
    return true;
  }

  void record(Kind kind, py::handle subject, uint32_t number, const py::object& names) {
    const uint32_t first = words_.size();
    std::vector<py::object> scratch;
    std::vector<std::pair<py::object, py::object>> found;
    read(kind, subject.ptr(), names.ptr(), scratch, [&](py::handle name, py::handle value) {
      found.emplace_back(py::reinterpret_borrow<py::object>(name),
                         py::reinterpret_borrow<py::object>(value));
    });
    const bool has_loose = kind == Kind::kItems && py::len(names);
    for (size_t at = 0; at < found.size(); ++at) {
      const auto& [name, value] = found[at];
      if (name) words_.push_back(note(name));
      if (has_loose && names.contains(name ? name : py::int_(at))) {
        kept_.append(py::type::of(value));
        words_.push_back(word_of(Py_TYPE(value.ptr())) | kLoose);
      } else {
        words_.push_back(value ? note(value) : 0);
      }
    }
    if (kind != Kind::kItems) kept_.append(names);
    facts_.push_back({kind, number, first, uint32_t(words_.size() - first), uint32_t(nodes_.size()),
                      kind == Kind::kItems ? nullptr : names.ptr(), 0});
  }

  int64_t note(const py::object& object) {
    PyObject* const address = object.ptr();
    if (PyUnicode_CheckExact(address) || PyLong_CheckExact(address)) {
      kept_.append(object);
    } else if (numbers_.emplace(address, nodes_.size()).second) {
      nodes_.push_back({address, Py_TYPE(address)});
      recorded_.push_back(object);
      is_described_.push_back(false);
      kept_.append(py::type::of(object));
    }
    return word_of(address);
  }

  uint32_t number(py::handle object) const {
    require_open();
    const auto found = numbers_.find(object.ptr());
    if (found == numbers_.end()) throw py::key_error("no earlier fact has led to this object");
    return found->second;
  }

  uint32_t describe(py::handle object) {
    const uint32_t found = number(object);
    is_described_[found] = true;
    return found;
  }

  void require_open() const {
    if (is_closed_) throw py::value_error("the witness is closed");
  }

  std::vector<Node> nodes_;
  std::vector<Fact> facts_;
  std::vector<int64_t> words_;
  std::vector<size_t> stages_;  // each one's first fact
  std::optional<Viewer> viewer_;
  py::list kept_;
  bool is_closed_ = false;
  // These last only while it records.
  std::vector<py::object> recorded_;
  std::vector<bool> is_described_;
  std::unordered_map<PyObject*, uint32_t> numbers_;
};

}  // namespace slurmft

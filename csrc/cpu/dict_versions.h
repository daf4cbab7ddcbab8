// Tells whether any of many dicts has changed, in far less time than comparing their items takes.
#pragma once

#include <Python.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace xpu_llm {

#if PY_VERSION_HEX < 0x030C0000

inline bool watch_dict(PyObject*) { return true; }

inline uint64_t version_of(const std::vector<PyObject*>& dicts) {
  uint64_t sum = 0;
  for (PyObject* dict : dicts) sum += reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
  return sum;
}

#else

// From Python 3.12 on, a dict has no version of its own, and calls its watchers instead. This holds
// only those that have changed, which are few. It is never freed, since dicts outlive statics.
inline auto& changes_by_dict = *new std::unordered_map<PyObject*, uint64_t>;

inline int count_change(PyDict_WatchEvent event, PyObject* dict, PyObject*, PyObject*) {
  if (event == PyDict_EVENT_DEALLOCATED) {
    changes_by_dict.erase(dict);
  } else {
    ++changes_by_dict[dict];
  }
  return 0;
}

// False if the interpreter, which has room for few watchers, has none left.
inline bool watch_dict(PyObject* dict) {
  static const int watcher = PyDict_AddWatcher(count_change);
  if (watcher >= 0 && PyDict_Watch(watcher, dict) == 0) return true;
  PyErr_Clear();
  return false;
}

inline uint64_t version_of(const std::vector<PyObject*>& dicts) {
  uint64_t sum = 0;
  if (changes_by_dict.empty()) return sum;
  for (PyObject* dict : dicts) {
    if (auto found = changes_by_dict.find(dict); found != changes_by_dict.end()) {
      sum += found->second;
    }
  }
  return sum;
}

#endif

}  // namespace xpu_llm

// Checks that Python's dicts still hold the very objects that they held when a program was traced.
//
// A model has tens of thousands of such entries. Python's `==` would take 1 for True and compare
// tensors by value, and a loop in Python would be too slow for each call. This library links no
// Python, so its caller lends it the functions, and holds the GIL.
#include <cstddef>
#include <cstdint>

#include "base/unaligned.h"

namespace fakelowp::ops::program {

using NextEntry = int (*)(const void* dict, ptrdiff_t* position, void** key, void** value);

// torch_fakelowp/program/dependencies/snapshot.py writes these.
struct WatchedDict {
  const char* dict;
  const void* const* entries;  // each key and its value, and then a null
  uint64_t version;            // at the last check
};

struct WatchedInstance {
  const char* object;
  const void* type;
  const void* dict;
};

namespace {

constexpr size_t kLookAhead = 16;

bool has_same_entries(NextEntry next, const WatchedDict& watched) {
  const void* const* expected = watched.entries;
  void* key = nullptr;
  void* value = nullptr;
  for (ptrdiff_t position = 0; next(watched.dict, &position, &key, &value) != 0; expected += 2) {
    if (expected[0] != key || expected[1] != value) return false;
  }
  return *expected == nullptr;
}

}  // namespace

// The model's weights have pushed the dicts out of the cache, so each costs a miss or three. Where
// Python counts a dict's changes (PEP 509), at `version_offset`, those misses overlap instead.
extern "C" [[gnu::visibility("default")]] bool fakelowp_dicts_hold(NextEntry next,
                                                                   WatchedDict* dicts, size_t count,
                                                                   size_t version_offset) {
  for (size_t i = 0; i < count; ++i) {
    if (i + kLookAhead < count) __builtin_prefetch(dicts[i + kLookAhead].dict + version_offset);
    const auto version = read<uint64_t>(dicts[i].dict + version_offset);
    if (version_offset != 0 && version == dicts[i].version) continue;
    if (!has_same_entries(next, dicts[i])) return false;
    dicts[i].version = version;
  }
  return true;
}

// Whether each object still has its class, which lies at `type_offset`, and its dict.
extern "C" [[gnu::visibility("default")]] bool fakelowp_instances_hold(
    void* (*get_dict)(const void* object, void* unused), void (*release)(void* object),
    const WatchedInstance* instances, size_t count, size_t type_offset) {
  for (size_t i = 0; i < count; ++i) {
    if (i + kLookAhead < count) __builtin_prefetch(instances[i + kLookAhead].object);
    const auto [object, type, expected] = instances[i];
    if (read<const void*>(object + type_offset) != type) return false;
    void* dict = get_dict(object, nullptr);
    release(dict);
    if (dict != expected) return false;
  }
  return true;
}

}  // namespace fakelowp::ops::program

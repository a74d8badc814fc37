// What the files of Python bindings share. Arrays are borrowed: the Python side keeps them alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace shardwise {

template <class Item>
using Array = nb::ndarray<Item, nb::c_contig, nb::device::cpu>;
using Floats = Array<float>;
using Bytes = Array<uint8_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Item>
const Item* data_or_null(const std::optional<Array<Item>>& array) { return array ? array->data() : nullptr; }

// A torch tensor comes as its address, since converting it would take as long as a small operation.
inline float* floats_at(uintptr_t address) { return reinterpret_cast<float*>(address); }

inline void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

void bind_groups(nb::module_& module);
void bind_matrices(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_team(nb::module_& module);

}  // namespace shardwise

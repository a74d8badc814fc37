// Python bindings of the collectives.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "dispatch.h"
#include "network_group.h"
#include "shared_group.h"

namespace shardwise {
namespace {

template <class Call>
auto without_gil(const nb::bytes& message, Call call) {
  const std::string_view view(message.c_str(), message.size());
  nb::gil_scoped_release released;
  return call(view);
}

// The methods of Python's ProcessGroup.
template <class Group>
nb::class_<Group> bind_process_group(nb::module_& module, const char* name) {
  return nb::class_<Group>(module, name)
      .def_prop_ro("seconds", &Group::seconds)
      .def("all_reduce", [](Group& self, const Floats& values) { self.all_reduce(values.data(), values.size()); },
           "values"_a.noconvert(), WithoutGil())
      .def("all_gather",
           [](Group& self, nb::bytes message) {
             nb::list result;
             for (const std::string& each : without_gil(message, [&](auto view) { return self.all_gather(view); })) {
               result.append(nb::bytes(each.data(), each.size()));
             }
             return result;
           })
      .def("broadcast", [](Group& self, nb::bytes message) {
        const std::string first = without_gil(message, [&](auto view) { return self.broadcast(view); });
        return nb::bytes(first.data(), first.size());
      });
}

void raise_rank_failed(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PeerFailed& failure) {
    const nb::object kind = nb::module_::import_("shardwise.errors").attr("RankFailed");
    PyErr_SetObject(kind.ptr(), kind(failure.rank, failure.what()).ptr());
  }
}

}  // namespace

void bind_groups(nb::module_& module) {
  nb::register_exception_translator(raise_rank_failed);
  nb::class_<WaitStyle>(module, "WaitStyle").def(nb::init<bool, bool>(), "spin"_a, "futex"_a);

  bind_process_group<SharedGroup>(module, "SharedGroup")
      .def_static("bytes_needed", &SharedGroup::bytes_needed)
      .def("copy_from",
           [](SharedGroup& self, int source, const Floats& values) {
             require(0 <= source && source < self.ranks(), "there is no such rank");
             self.broadcast(values.data(), values.size(), nullptr, source);
           },
           "source"_a, "values"_a.noconvert(), WithoutGil())
      .def("__init__",
           [](SharedGroup* self, Bytes mapping, int rank, int ranks, Array<uint64_t> heartbeat, WaitStyle style,
              const std::string& isa) {
             require(mapping.size() >= SharedGroup::bytes_needed(ranks), "the mapping is too small");
             new (self) SharedGroup(mapping.data(), rank, ranks, heartbeat.data(), style, kernels_named(isa));
           },
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>());

  bind_process_group<NetworkGroup>(module, "NetworkGroup")
      .def("__init__",
           [](NetworkGroup* self, SharedGroup* local, int rank, const std::vector<std::pair<int, int>>& hosts,
              Array<uint64_t> heartbeat, WaitStyle style, const std::string& isa, double timeout) {
             new (self) NetworkGroup(local, rank, hosts, heartbeat.data(), style, kernels_named(isa), timeout);
           },
           "local"_a.none(), "rank"_a, "hosts"_a, "heartbeat"_a, "style"_a, "isa"_a, "timeout"_a, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 5>());
}

}  // namespace shardwise

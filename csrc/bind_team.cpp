// Python bindings of a rank's threads.
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "team.h"

namespace shardwise {

void bind_team(nb::module_& module) {
  using Cpus = std::vector<std::vector<int>>;
  nb::class_<Trace>(module, "Trace")
      .def_ro("busy", &Trace::busy)
      .def_ro("alone", &Trace::alone)
      .def_ro("in_jobs", &Trace::in_jobs);
  nb::class_<Team>(module, "Team", nb::is_weak_referenceable())
      .def(nb::init<int, WaitStyle, const Cpus&, std::vector<double>>(), "threads"_a, "style"_a, "cpus"_a = Cpus(),
           "speeds"_a = std::vector<double>())
      .def("share_start",
           [](const Team& self, int items, int member) {
             if (member < 0 || member > self.size()) throw nb::index_error("the team has no such member");
             return self.share_start(items, member);
           },
           "items"_a, "member"_a)
      .def("use_threads_of",
           [](Team& self, uintptr_t parallel, uintptr_t thread_number, uintptr_t thread_count) {
             self.use_threads_of({reinterpret_cast<decltype(OpenMp::parallel)>(parallel),
                                  reinterpret_cast<int (*)()>(thread_number), reinterpret_cast<int (*)()>(thread_count)});
           })
      .def("start_trace", &Team::start_trace)
      .def("stop_trace", &Team::stop_trace);
}

}  // namespace shardwise

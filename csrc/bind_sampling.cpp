// Python bindings of sampling's passes over the logits.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "logit_scanner.h"

namespace nb = nanobind;

namespace shardwise {
namespace {

using Row = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Scores = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Columns = std::vector<int>;
using PenaltyFields = std::tuple<Row, Scores, Columns, double, Columns, std::vector<int>, double, double>;
using DrawFields = std::tuple<Row, Row, double, double, std::array<uint32_t, 2>>;
using SurveyFields = std::tuple<Row, bool, double, int, float>;

template <class Array>
auto* data_of(const Array& row, const LogitScanner& scanner) {
  if (row.size() != size_t(scanner.width())) throw nb::value_error("a row of logits has the wrong width");
  return row.data();
}

void penalize(LogitScanner& self, std::vector<PenaltyFields> fields) {
  std::vector<Penalties> rows;
  for (auto& [logits, scores, seen, repetition, generated, counts, presence, frequency] : fields) {
    rows.push_back({data_of(logits, self), data_of(scores, self), std::move(seen), float(repetition), std::move(generated),
                    std::move(counts), presence, frequency});
  }
  nb::gil_scoped_release released;
  self.penalize(rows);
}

auto draw(LogitScanner& self, const std::vector<DrawFields>& fields) {
  std::vector<Draw> rows;
  for (const auto& [logits, scores, temperature, cutoff, key] : fields) {
    rows.push_back({data_of(logits, self), data_of(scores, self), temperature, cutoff, key});
  }
  nb::gil_scoped_release released;
  std::vector<std::tuple<double, int>> results;
  for (const Best& best : self.draw(rows)) results.emplace_back(best.score, best.column);
  return results;
}

auto survey(LogitScanner& self, const std::vector<SurveyFields>& fields) {
  std::vector<Survey> rows;
  for (const auto& [scores, rules_out, temperature, count, floor] : fields) {
    rows.push_back({data_of(scores, self), rules_out, temperature, count, floor});
  }
  nb::gil_scoped_release released;
  std::vector<std::tuple<double, std::vector<int>, std::vector<double>>> results;
  for (Surveyed& each : self.survey(rows)) results.emplace_back(each.log_mass, std::move(each.columns), std::move(each.scores));
  return results;
}

}  // namespace

void bind_sampling(nb::module_& module) {
  nb::class_<LogitScanner>(module, "LogitScanner")
      .def("__init__",
           [](LogitScanner* self, const std::string& isa, Team& team, int first_id, int width) {
             new (self) LogitScanner(kernels_named(isa), team, first_id, width);
           },
           nb::keep_alive<1, 3>())
      .def("rule_out", &LogitScanner::rule_out)
      .def("penalize", &penalize)
      .def("draw", &draw)
      .def("survey", &survey);
}

}  // namespace shardwise

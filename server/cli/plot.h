#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

namespace paramd::cli {

struct Plot {
  // The terminal's, or else $COLUMNS, or else 80.
  static int Columns();
  // How many points fit across.
  static int Resolution();

  // Draws the curve in Braille dots, with labelled axes. Points that an axis cannot show, such as 0
  // on a log axis, are left out.
  void Print(std::ostream& out) const;

  // Ascending, with one rate each.
  std::vector<int64_t> steps;
  std::vector<double> rates;
  // A step to mark on the axis.
  std::optional<int64_t> now;
  bool log_axis = false;
};

}  // namespace paramd::cli

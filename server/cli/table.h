#pragma once

#include <algorithm>
#include <ostream>
#include <string>
#include <vector>

namespace paramd::cli {

using TableRows = std::vector<std::vector<std::string>>;

// Prints rows with their columns lined up. The first is the heading; alone, it prints nothing.
inline void PrintTable(const TableRows& rows, const std::string& indent, std::ostream& out) {
  if (rows.size() < 2) return;
  const auto width_of = [](const std::string& text) {
    return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
  };
  std::vector<std::ptrdiff_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  for (const auto& row : rows) {
    std::string line = indent;
    for (size_t i = 0; i < row.size(); ++i) {
      line += row[i] + std::string(widths[i] - width_of(row[i]) + 2, ' ');
    }
    out << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

}  // namespace paramd::cli

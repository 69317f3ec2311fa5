#include "server/cli/plot.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace paramd::cli {
namespace {

constexpr int kPlotRows = 13;
constexpr int kRowsPerLabel = 4;
// A label, a space and the axis.
constexpr int kLabelColumns = 10;
constexpr int kMarginColumns = kLabelColumns + 2;

// Each character holds 2 by 4 dots.
class Canvas {
 public:
  explicit Canvas(int columns) : cells_(kPlotRows, std::vector<int>(columns)) {}

  int width() const { return 2 * static_cast<int>(cells_[0].size()); }
  static int height() { return 4 * kPlotRows; }

  // From the top left.
  void Line(int x0, int y0, int x1, int y1) {
    constexpr std::array<std::array<int, 2>, 4> kBits = {{{1, 8}, {2, 16}, {4, 32}, {64, 128}}};
    const int length = std::max({std::abs(x1 - x0), std::abs(y1 - y0), 1});
    for (int i = 0; i <= length; ++i) {
      const int x = x0 + static_cast<int>(std::lround(1.0 * (x1 - x0) * i / length));
      const int y = y0 + static_cast<int>(std::lround(1.0 * (y1 - y0) * i / length));
      cells_[y / 4][x / 2] |= kBits[y % 4][x % 2];
    }
  }

  std::string Row(int row) const {
    std::string text;
    for (const int dots : cells_[row]) {
      // U+2800 and up, in UTF-8.
      text += dots == 0 ? std::string(" ")
                        : std::string{'\xE2', static_cast<char>(0xA0 | dots >> 6),
                                      static_cast<char>(0x80 | (dots & 63))};
    }
    return text.substr(0, text.find_last_not_of(' ') + 1);
  }

 private:
  std::vector<std::vector<int>> cells_;
};

}  // namespace

int Plot::Columns() {
  int columns = 80;
  const char* wish = std::getenv("COLUMNS");
  if (winsize size{}; ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    columns = size.ws_col;
  } else if (int parsed = 0; wish != nullptr && absl::SimpleAtoi(wish, &parsed)) {
    columns = parsed;
  }
  return std::clamp(columns, 40, 200);
}

int Plot::Resolution() { return 2 * (Columns() - kMarginColumns); }

void Plot::Print(std::ostream& out) const {
  std::vector<double> heights;
  double low = log_axis ? HUGE_VAL : 0;
  double high = -HUGE_VAL;
  for (const double rate : rates) {
    const double height = heights.emplace_back(log_axis ? std::log10(rate) : rate);
    if (!std::isfinite(height)) continue;
    low = std::min(low, height);
    high = std::max(high, height);
  }
  if (high < low) {
    out << "  no rate here is finite" << (log_axis ? " and above 0\n" : "\n");
    return;
  }
  if (high == low) (log_axis ? --low : ++high);

  const int columns = Columns() - kMarginColumns;
  Canvas canvas(columns);
  const auto x_of = [&](int64_t step) {
    const auto span = static_cast<double>(std::max<int64_t>(steps.back() - steps.front(), 1));
    return static_cast<int>(
        std::lround(static_cast<double>(step - steps.front()) / span * (canvas.width() - 1)));
  };
  // The ends lie in the middle of the first and last rows, beside their labels.
  const auto y_of = [&](double height) {
    return 1 +
           static_cast<int>(std::lround((high - height) / (high - low) * (Canvas::height() - 4)));
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    if (!std::isfinite(heights[i])) continue;
    const size_t from = i > 0 && std::isfinite(heights[i - 1]) ? i - 1 : i;
    canvas.Line(x_of(steps[from]), y_of(heights[from]), x_of(steps[i]), y_of(heights[i]));
  }

  for (int row = 0; row < kPlotRows; ++row) {
    const double height = low + (high - low) * (1.0 * (kPlotRows - 1 - row) / (kPlotRows - 1));
    out << (row % kRowsPerLabel == 0 ? absl::StrFormat("%*.3g ┤", kLabelColumns,
                                                       log_axis ? std::pow(10, height) : height)
                                     : absl::StrFormat("%*s │", kLabelColumns, ""))
        << canvas.Row(row) << '\n';
  }
  const int marked = now && *now >= steps.front() && *now <= steps.back() ? x_of(*now) / 2 : -1;
  out << std::string(kLabelColumns + 1, ' ') << "└";
  for (int column = 0; column < columns; ++column) out << (column == marked ? "▲" : "─");
  const std::string first = absl::StrCat(steps.front());
  out << absl::StrFormat("\n%*s  %s %*d\n", kLabelColumns, "step", first,
                         std::max(columns - static_cast<int>(first.size()) - 1, 0), steps.back());
}

}  // namespace paramd::cli

#include "bench/plot.hpp"

#include <algorithm>
#include <cmath>

#include "base/text.hpp"

namespace braid::bench {
namespace {

constexpr int kPanelWidth = 460;
constexpr int kPanelHeight = 320;
constexpr int kTitleHeight = 30;
constexpr int kColumns = 2;
// The frame within a panel.
constexpr int kLeft = 64;
constexpr int kRight = kPanelWidth - 24;
constexpr int kTop = 30;
constexpr int kBottom = kPanelHeight - 34;
/// Colour-blind readers can tell these colours apart.
constexpr std::array kColours{"#0072b2", "#d55e00"};

std::string label(double x, double y, std::string_view words, std::string_view anchor,
                  std::string_view colour = "#222") {
  std::string escaped;
  for (const unsigned char letter : words) {
    const bool isPlain = letter >= ' ' && letter < 0x7f && letter != '<' && letter != '>' && letter != '&';
    escaped += isPlain ? std::string(1, static_cast<char>(letter)) : text("&#{};", std::max<int>(letter, ' '));
  }
  return text(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}" fill="{}">{}</text>)", x, y, anchor, colour, escaped) +
         '\n';
}

std::string gridLine(double x1, double y1, double x2, double y2) {
  return text(R"(<path d="M{:.0f} {:.0f}L{:.0f} {:.0f}" stroke="#ddd"/>)", x1, y1, x2, y2) + '\n';
}

/// A logarithmic axis, which maps the exponents from `least` to `most` onto the pixels from `from` to `to`.
struct Axis {
  int least;
  int most;
  int from;
  int to;

  [[nodiscard]] double at(double exponent) const {
    return from + (to - from) * (exponent - least) / std::max(most - least, 1);
  }
};

std::string panel(const Setup& setup, std::span<const Row> rows) {
  std::vector<double> decades;
  for (const Row& row : rows) {
    for (const Outcome& outcome : row.outcomes) decades.push_back(std::log10(outcome.microseconds));
  }
  const auto [fastest, slowest] = std::ranges::minmax(decades);
  const Axis y{static_cast<int>(std::floor(fastest)), static_cast<int>(std::ceil(slowest)), kBottom, kTop};
  const Axis x{static_cast<int>(std::log2(rows.front().bytes)),
               static_cast<int>(std::ceil(std::log2(rows.back().bytes))), kLeft, kRight};

  std::string drawn = label(kLeft, kTop - 10, seriesName(rows.front().collective, rows.front().fromGraph), "start");
  for (int decade = y.least; decade <= y.most; ++decade) {
    drawn += gridLine(kLeft, y.at(decade), kRight, y.at(decade));
    drawn += label(kLeft - 6, y.at(decade) + 4, text("{:g} us", std::pow(10, decade)), "end");
  }
  for (int power = x.least; power <= x.most; power += 1 + (x.most - x.least) / 6) {
    drawn += gridLine(x.at(power), kTop, x.at(power), kBottom);
    drawn += label(x.at(power), kBottom + 16, formatBytes(uint64_t{1} << power), "middle");
  }
  for (size_t library = 0; library < setup.libraries.size(); ++library) {
    std::string points;
    for (const Row& row : rows) {
      points +=
          text("{:.1f},{:.1f} ", x.at(std::log2(row.bytes)), y.at(std::log10(row.outcomes[library].microseconds)));
    }
    drawn +=
        text(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>)", points, kColours[library]) + '\n';
    drawn += label(kLeft + 8, kTop + 16.0 * static_cast<double>(library + 1), setup.libraries[library].name, "start",
                   kColours[library]);
  }
  return drawn;
}

}  // namespace

std::string plot(const std::string& title, const Setup& setup, std::span<const Row> rows) {
  std::string body;
  int panels = 0;
  for (; !rows.empty(); ++panels) {
    size_t length = 1;
    while (length < rows.size() && rows[length].collective == rows[0].collective &&
           rows[length].fromGraph == rows[0].fromGraph)
      ++length;
    body += text("<g transform=\"translate({} {})\">\n{}</g>\n", panels % kColumns * kPanelWidth,
                 kTitleHeight + panels / kColumns * kPanelHeight, panel(setup, rows.first(length)));
    rows = rows.subspan(length);
  }
  return text(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{}\" height=\"{}\" font-family=\"sans-serif\" "
      "font-size=\"12\">\n"
      "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}{}</svg>\n",
      kColumns * kPanelWidth, kTitleHeight + ceilDiv(panels, kColumns) * kPanelHeight, label(kLeft, 20, title, "start"),
      body);
}

}  // namespace braid::bench

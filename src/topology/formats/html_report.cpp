#include "topology/formats/html_report.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "topology/formats/xml.hpp"

namespace braid::topology {
namespace {

constexpr std::string_view kStyle = R"(
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 24px; }
h1 { font-size: 20px; margin: 0 0 4px; overflow-wrap: anywhere; }
h2 { font-size: 15px; margin: 20px 0 6px; }
p { margin: 3px 0; }
.drawing { overflow-x: auto; }
svg text { font-size: 11px; text-anchor: middle; dominant-baseline: central; fill: #1c2430; }
svg .side { text-anchor: start; }
svg .figure { font-size: 10px; fill: #566070; paint-order: stroke; stroke: #fff; stroke-width: 4px; }
svg .stop { font-size: 10px; fill: #fff; }
svg path { fill: none; stroke: #8892a0; stroke-width: 1.5; }
svg .guide { stroke: #e8ebef; }
svg .nvlink { stroke: #4c9a2a; }
svg .limit { stroke: #d1242f; stroke-width: 3.5; }
rect { stroke: #8892a0; fill: #f1f3f6; }
.CPU { fill: #dbe7fb; } .GPU, .NVSwitch { fill: #ddf2d1; } .NIC, .port { fill: #fdebcf; }
.maps { display: flex; flex-wrap: wrap; gap: 0 32px; }
table { border-collapse: collapse; font-size: 11px; }
th { font-weight: 600; padding: 2px 6px; }
td { min-width: 34px; height: 26px; text-align: center; border: 1px solid #fff; }
)";

constexpr std::array kRingColours{"#1f6feb", "#bf3989", "#1a7f72", "#b25e00", "#7c4dcc", "#57606a"};

constexpr double kMargin = 96;
constexpr double kColumn = 86;
constexpr double kRow = 54;
constexpr double kRingRow = 44;
constexpr double kHalfHeight = 11;

/// An SVG drawing of the PCI tree from the CPUs down, with the GPUs and net devices in its last row. Below the tree
/// come the NVLinks, and then one row for each distinct ring.
class Drawing {
 public:
  explicit Drawing(const HostPlan& plan)
      : plan_(plan),
        graph_(plan.graph),
        bottleneck_(plan.bottleneck(Pattern::ring).edge),
        children_(graph_.nodes.size()),
        places_(graph_.nodes.size()) {
    std::vector<bool> shown(graph_.nodes.size());
    const auto show = [&](int node) {
      for (; node >= 0 && !shown[node]; node = graph_.nodes[node].parent) {
        shown[node] = true;
        (graph_.nodes[node].parent < 0 ? roots_ : children_[graph_.nodes[node].parent]).push_back(node);
      }
    };
    for (const GpuDevice& gpu : graph_.gpus) show(gpu.node);
    for (const NetDevice& net : graph_.nets) show(net.node);
    for (const int root : roots_) place(root, 0);
    for (const int leaf : leaves_) places_[leaf].y = floor_;
  }

  std::string svg() {
    drawCpuEdges();
    for (const int root : roots_) drawBranch(root);
    double bottom = drawNvlinks() + kRingRow;
    const size_t rows = plan_.rings.period();
    for (size_t ring = 0; ring < rows; ++ring, bottom += kRingRow)
      drawRing(ring, bottom, plan_.rings.list.size() / rows);
    const double width = kMargin + kColumn * static_cast<double>(leaves_.size());
    return text(
        R"(<svg role="img" aria-label="The machine and its rings" viewBox="0 0 {0} {1}" width="{0}" height="{1}">)"
        "\n{2}{3}</svg>\n",
        width, bottom - kRingRow / 2, lines_, boxes_);
  }

 private:
  struct Point {
    double x = 0;
    double y = 0;
  };

  /// Lays out a subtree: each leaf takes the next column, and each parent is centred over its children.
  void place(int node, int depth) {
    places_[node].y = kRow * (depth + 0.8);
    floor_ = std::max(floor_, places_[node].y);
    for (const int child : children_[node]) place(child, depth + 1);
    if (children_[node].empty()) {
      places_[node].x = kMargin + kColumn * (static_cast<double>(leaves_.size()) + 0.5);
      leaves_.push_back(node);
    } else {
      places_[node].x = (places_[children_[node].front()].x + places_[children_[node].back()].x) / 2;
    }
  }

  /// Draws an edge and its opposite edge as one line.
  void drawEdge(int index, const std::string& shape, std::optional<Point> label) {
    const Edge& edge = graph_.edges[index];
    const bool isBottleneck =
        bottleneck_ >= 0 && (index == bottleneck_ || graph_.find(edge.to, edge.from, edge.kind) == bottleneck_);
    const std::string_view style = isBottleneck ? "limit" : (edge.kind == EdgeKind::nvlink ? "nvlink" : "wire");
    lines_ += text("<path class=\"{}\" d=\"{}\"><title>{}: {:.4g} GB/s</title></path>\n", style, shape,
                   escapeMarkup(graph_.describeEdge(index)), edge.bandwidth);
    if (label && edge.bandwidth < kUnlimited) {
      boxes_ += text("<text class=\"figure\" x=\"{}\" y=\"{}\">{:.4g}</text>\n", label->x, label->y, edge.bandwidth);
    }
  }

  void drawBox(const Node& node, Point centre, double width) {
    constexpr size_t kLettersThatFit = 11;
    std::string label =
        node.kind == NodeKind::pciSwitch || node.kind == NodeKind::nic ? std::string(nameOf(node.kind)) : node.name;
    if (label.size() > kLettersThatFit) {
      // Keep the end of a long name, since that is where net devices differ, and do not cut a UTF-8 character.
      size_t tail = label.size() - (kLettersThatFit - 1);
      while ((label[tail] & 0xc0) == 0x80) ++tail;
      label = "…" + label.substr(tail);
    }
    boxes_ += text(R"(<g><title>{}</title><rect class="{}" x="{}" y="{}" width="{}" height="{}" rx="4"/>)"
                   "<text x=\"{}\" y=\"{}\">{}</text></g>\n",
                   escapeMarkup(node.name), nameOf(node.kind), centre.x - width / 2, centre.y - kHalfHeight, width,
                   2 * kHalfHeight, centre.x, centre.y, escapeMarkup(label));
  }

  void drawCpuEdges() {
    for (size_t i = 1; i < roots_.size(); ++i) {
      const int edge = graph_.find(roots_[i - 1], roots_[i], EdgeKind::betweenCpus);
      const Point left = places_[roots_[i - 1]];
      const Point right = places_[roots_[i]];
      if (edge >= 0) drawEdge(edge, text("M{} {}H{}", left.x, left.y, right.x), Point{(left.x + right.x) / 2, left.y});
    }
  }

  void drawBranch(int node) {
    const Point top = places_[node];
    for (const int child : children_[node]) {
      const Point low = places_[child];
      int edge = graph_.find(child, node, EdgeKind::c2c);
      if (edge < 0) edge = graph_.nodes[child].edges.front();
      drawEdge(edge, text("M{} {}V{}H{}V{}", top.x, top.y, top.y + 20, low.x, low.y), Point{low.x, low.y - 21});
      drawBranch(child);
    }
    drawBox(graph_.nodes[node], top, kColumn - 6);
  }

  /// Returns the y coordinate of the bottom of what was drawn.
  double drawNvlinks() {
    const double top = floor_ + kHalfHeight;
    double bottom = top;
    const Node* nvSwitch = nullptr;
    for (const GpuDevice& gpu : graph_.gpus) {
      const double x = places_[gpu.node].x;
      for (const int index : graph_.nodes[gpu.node].edges) {
        const Edge& edge = graph_.edges[index];
        const double farX = places_[edge.to].x;
        if (edge.kind != EdgeKind::nvlink) continue;
        if (graph_.nodes[edge.to].kind == NodeKind::nvSwitch) {
          nvSwitch = &graph_.nodes[edge.to];
          drawEdge(index, text("M{} {}v34", x, top), Point{x, top + 14});
        } else if (graph_.nodes[edge.to].kind == NodeKind::gpu && farX > 0 &&
                   (farX > x || graph_.find(edge.to, edge.from, edge.kind) < 0)) {
          const double sag = std::min(4 + 13 * std::abs(farX - x) / kColumn, 170.0);
          drawEdge(index, text("M{} {}Q{} {} {} {}", x, top, (x + farX) / 2, top + 2 * sag, farX, top),
                   Point{(x + farX) / 2, top + sag});
          bottom = std::max(bottom, top + sag);
        }
      }
    }
    if (nvSwitch == nullptr) return bottom;
    const double width = kColumn * static_cast<double>(leaves_.size());
    drawBox(*nvSwitch, {kMargin + width / 2, top + 40}, width - 6);
    return std::max(bottom, top + 40);
  }

  /// Draws one ring in the row at `y`, with its GPUs numbered in order. Hops to the right arch over the row, and hops
  /// to the left under it.
  void drawRing(size_t index, double y, size_t copies) {
    const GraphChannel& ring = plan_.rings.list[index];
    const char* colour = kRingColours[index % kRingColours.size()];
    std::vector<double> stops;
    if (ring.entry >= 0) stops.push_back(places_[graph_.nets[ring.entry].node].x);
    for (const int gpu : ring.gpus) stops.push_back(places_[graph_.gpus[gpu].node].x);
    stops.push_back(ring.exit >= 0 ? places_[graph_.nets[ring.exit].node].x : stops.front());

    for (const int leaf : leaves_)
      lines_ += text("<path class=\"guide\" d=\"M{} {}v{}\"/>", places_[leaf].x, y - kRingRow / 2, kRingRow);
    boxes_ +=
        text("\n<g><title>{}</title><text class=\"side\" x=\"0\" y=\"{}\">Ring {}{}</text>\n",
             escapeMarkup(plan_.describe(ring, Pattern::ring)), y, index, copies > 1 ? text(" × {}", copies) : "");
    for (size_t i = 1; i < stops.size(); ++i) {
      const double span = stops[i] - stops[i - 1];
      const double rise = std::copysign(std::min(8 + 6 * std::abs(span) / kColumn, kRingRow - 6), span);
      boxes_ +=
          text("<path style=\"stroke:{}\" d=\"M{} {}q{} {} {} 0\"/>", colour, stops[i - 1], y, span / 2, -rise, span);
    }
    const auto mark = [&](double x, std::string_view label) {
      boxes_ += text(R"(<rect style="fill:{};stroke:none" x="{}" y="{}" width="{}" height="16" rx="8"/>)"
                     "<text class=\"stop\" x=\"{}\" y=\"{}\">{}</text>\n",
                     colour, x - 5 - 3.0 * label.size(), y - 8, 10 + 6 * label.size(), x, y, label);
    };
    for (size_t i = 0; i < ring.gpus.size(); ++i) mark(stops[i + (ring.entry >= 0 ? 1 : 0)], std::to_string(i + 1));
    if (ring.entry >= 0) mark(stops.front(), ring.entry == ring.exit ? "in, out" : "in");
    if (ring.entry != ring.exit) mark(stops.back(), "out");
    boxes_ += "</g>\n";
  }

  const HostPlan& plan_;
  const Graph& graph_;
  int bottleneck_;
  std::vector<std::vector<int>> children_;
  std::vector<Point> places_;
  std::vector<int> roots_;
  std::vector<int> leaves_;
  double floor_ = 0;  ///< The y coordinate of the tree's last row.
  std::string lines_;
  std::string boxes_;  ///< The SVG that is drawn on top of `lines_`.
};

std::string heatMap(const HostPlan& plan, std::string_view heading, const std::vector<std::vector<double>>& values) {
  const Graph& graph = plan.graph;
  double most = 0;
  for (const auto& row : values) most = std::max(most, std::ranges::max(row));
  std::string out = text("<section><h2>{}</h2><table>\n<tr><th>rank</th>", heading);
  for (const GpuDevice& gpu : graph.gpus) out += text("<th>{}</th>", formatRanks(gpu.ranks));
  for (int from = 0; from < std::ssize(values); ++from) {
    out += text("</tr>\n<tr><th>{}</th>", formatRanks(graph.gpus[from].ranks));
    for (int to = 0; to < std::ssize(values); ++to) {
      const double value = values[from][to];
      const double heat = value > 0 ? value / most : 0;
      out += text(R"(<td style="background:hsl(212 75% {:.0f}%);color:{}" title="{} to {}: {}">{}</td>)",
                  97 - 57 * heat, heat > 0.7 ? "#fff" : "inherit", escapeMarkup(graph.gpuNode(from).name),
                  escapeMarkup(graph.gpuNode(to).name), nameOf(plan.paths.between(from, to).type),
                  value > 0 ? text("{:.3g}", value) : "");
    }
  }
  return out + "</tr>\n</table></section>\n";
}

std::string summary(const HostPlan& plan, Pattern pattern) {
  const ChannelSet& channels = plan.channels(pattern);
  const int edge = plan.bottleneck(pattern).edge;
  const std::string_view name = pattern == Pattern::ring ? "Rings" : "Trees";
  if (edge < 0) return text("<p><b>{}:</b> no link is used.</p>\n", name);
  return text("<p><b>{}:</b> {} × {:.4g} = {:.4g} GB/s, limited by {}.</p>\n", name, channels.list.size(),
              channels.speed, channels.bandwidth(), escapeMarkup(plan.graph.describeEdge(edge)));
}

}  // namespace

std::string formatHtmlReport(const HostPlan& plan, std::string_view title) {
  std::string out = text(
      "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      "<title>Braid: {0}</title>\n<style>{1}</style>\n</head>\n<body>\n<h1>{0}</h1>\n",
      escapeMarkup(title), kStyle);
  out +=
      text("<p>{} GPUs a host, {} host{}. Figures are in GB/s, from the links' nominal speeds and not measured.</p>\n",
           plan.graph.gpus.size(), plan.hosts, plan.hosts == 1 ? "" : "s");
  for (const std::string& warning : plan.graph.warnings) out += text("<p>Note: {}.</p>\n", escapeMarkup(warning));
  out += summary(plan, Pattern::ring) + summary(plan, Pattern::tree);
  out +=
      "<h2>The machine and its rings</h2>\n<p>The link that limits the rings is red. Each ring numbers its GPUs in "
      "order.</p>\n";
  out += text("<div class=\"drawing\">{}</div>\n<div class=\"maps\">\n", Drawing(plan).svg());

  std::vector<std::vector<double>> bandwidths(plan.graph.gpus.size());
  for (int from = 0; from < std::ssize(bandwidths); ++from) {
    for (int to = 0; to < std::ssize(bandwidths); ++to)
      bandwidths[from].push_back(from == to ? 0 : plan.paths.between(from, to).bandwidth);
  }
  out += heatMap(plan, "Bandwidth, from row to column", bandwidths);
  out += heatMap(plan, "Planned traffic: rings", plan.traffic(Pattern::ring));
  out += heatMap(plan, "Planned traffic: trees", plan.traffic(Pattern::tree));
  return out + "</div>\n</body>\n</html>\n";
}

}  // namespace braid::topology

#include "topology/search/mesh_rings.hpp"

#include <bitset>
#include <numeric>
#include <set>

#include "topology/search/graph.hpp"
#include "topology/search/random.hpp"

namespace braid::topology {
namespace {

using Counts = std::vector<std::vector<int>>;
using GpuSet = std::bitset<kMaxGpus>;

struct Permutation {
  std::vector<int> next;
  std::vector<int> previous;
  int loops = 0;

  void countLoops() {
    GpuSet seen;
    loops = 0;
    for (size_t start = 0; start < next.size(); ++start) {
      if (!seen[start]) ++loops;
      for (size_t gpu = start; !seen[gpu]; gpu = next[gpu]) seen[gpu] = true;
    }
  }
};

class Annealing {
 public:
  Annealing(Counts edges, int degree) : gpus_(edges.size()), permutations_(degree) {
    for (Permutation& permutation : permutations_) draw(edges, permutation);
  }

  bool run(int64_t trades) {
    const auto redrawPeriod = static_cast<int64_t>(100 * permutations_.size());
    for (int64_t trade = 1; trade <= trades; ++trade) {
      const size_t faulty = pickFaulty();
      if (faulty == permutations_.size()) return true;
      if (permutations_.size() == 1) break;
      if (trade % redrawPeriod == 0) redraw(faulty);
      tryTrade(permutations_[faulty], permutations_[other(faulty)]);
    }
    return false;
  }

  [[nodiscard]] std::vector<std::vector<int>> rings() const {
    std::vector<std::vector<int>> result;
    for (const Permutation& permutation : permutations_) {
      auto& ring = result.emplace_back(1, 0);
      while (ring.size() < gpus_) ring.push_back(permutation.next[ring.back()]);
    }
    return result;
  }

 private:
  /// The index of a random permutation other than `index`.
  size_t other(size_t index) { return (index + 1 + random_.below(permutations_.size() - 1)) % permutations_.size(); }

  /// The index of a random permutation that is not yet a ring, or the number of permutations if all are rings.
  size_t pickFaulty() {
    const size_t count = permutations_.size();
    const size_t first = random_.below(count);
    for (size_t index = first; index < first + count; ++index) {
      if (permutations_[index % count].loops > 1) return index % count;
    }
    return count;
  }

  /// Bipartite matching: finds a successor for GPU `from`, and reassigns others along an augmenting path.
  bool match(const Counts& edges, int from, Permutation& permutation, GpuSet& tried) {
    const size_t first = random_.below(gpus_);
    for (size_t offset = 0; offset < gpus_; ++offset) {
      const size_t to = (first + offset) % gpus_;
      if (edges[from][to] == 0 || tried[to]) continue;
      tried[to] = true;
      if (permutation.previous[to] >= 0 && !match(edges, permutation.previous[to], permutation, tried)) continue;
      permutation.previous[to] = from;
      permutation.next[from] = static_cast<int>(to);
      return true;
    }
    return false;
  }

  /// Draws a random permutation from `edges`, and removes the edges that it uses.
  void draw(Counts& edges, Permutation& permutation) {
    permutation.next.assign(gpus_, -1);
    permutation.previous.assign(gpus_, -1);
    for (size_t gpu = 0; gpu < gpus_; ++gpu) {
      GpuSet tried;
      match(edges, static_cast<int>(gpu), permutation, tried);
    }
    for (size_t gpu = 0; gpu < gpus_; ++gpu) --edges[gpu][permutation.next[gpu]];
    permutation.countLoops();
  }

  /// Draws up to four permutations again from their pooled edges. A trade between two permutations never changes the
  /// parity of the total number of loops, but this can.
  void redraw(size_t faulty) {
    const std::set<size_t> chosen{faulty, other(faulty), other(faulty), other(faulty)};
    Counts edges(gpus_, std::vector<int>(gpus_));
    for (const size_t index : chosen) {
      for (size_t gpu = 0; gpu < gpus_; ++gpu) ++edges[gpu][permutations_[index].next[gpu]];
    }
    for (const size_t index : chosen) draw(edges, permutations_[index]);
  }

  /// Swaps the two permutations' successors of `start`, and of as few other GPUs as keeps both of them permutations.
  /// Calling it again undoes it.
  static void trade(Permutation& left, Permutation& right, int start) {
    int gpu = start;
    do {
      const int taken = right.next[gpu];
      const int displaced = left.previous[taken];
      std::swap(left.next[gpu], right.next[gpu]);
      left.previous[taken] = gpu;
      right.previous[right.next[gpu]] = gpu;
      gpu = displaced;
    } while (gpu != start);
  }

  /// Makes a random trade, and keeps it if it adds no loops. It rarely keeps one that adds two, to escape a local
  /// optimum.
  void tryTrade(Permutation& left, Permutation& right) {
    constexpr size_t kOddsAgainstWorse = 200;
    const auto start = static_cast<int>(random_.below(gpus_));
    if (left.next[start] == right.next[start]) return;
    const int leftLoops = left.loops;
    const int rightLoops = right.loops;
    trade(left, right, start);
    left.countLoops();
    right.countLoops();
    const int growth = left.loops + right.loops - leftLoops - rightLoops;
    if (growth <= 0 || (growth == 2 && random_.below(kOddsAgainstWorse) == 0)) return;
    trade(left, right, start);
    left.loops = leftLoops;
    right.loops = rightLoops;
  }

  size_t gpus_;
  std::vector<Permutation> permutations_;
  Random random_;
};

}  // namespace

std::vector<std::vector<int>> splitIntoRings(const Counts& edges, int64_t trades) {
  const int degree = std::accumulate(edges[0].begin(), edges[0].end(), 0);
  for (size_t gpu = 0; gpu < edges.size(); ++gpu) {
    int incoming = 0;
    for (const auto& row : edges) incoming += row[gpu];
    if (degree == 0 || incoming != degree || std::accumulate(edges[gpu].begin(), edges[gpu].end(), 0) != degree)
      return {};
  }
  Annealing annealing(edges, degree);
  return annealing.run(trades) ? annealing.rings() : Counts();
}

}  // namespace braid::topology

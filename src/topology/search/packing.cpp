#include "topology/search/packing.hpp"

#include <algorithm>

namespace braid::topology {
namespace {

/// Room for one channel, allowing for rounding.
constexpr double kOne = 1 - 1e-9;
/// The depth-first search gives up after this many steps for each GPU. One that has gone wrong early seldom recovers,
/// and starting again does better.
constexpr int kStepsPerGpu = 24;
constexpr size_t kEntriesTried = 4;
constexpr size_t kExitsTried = 3;

double distance(PathType type) { return static_cast<double>(type); }

}  // namespace

Packing::Packing(const SearchSpace& space, double speed, ExitPolicy exit)
    : space_(space),
      exit_(exit),
      left_(space.capacities),
      successors_(space.gpus),
      predecessors_(space.gpus),
      choices_(space.gpus) {
  for (double& left : left_) left /= speed;
}

void Packing::fill(size_t wanted) {
  while (placed_.size() < wanted && addOne()) {
  }
}

void Packing::improve(size_t wanted, int64_t work) {
  shuffles_ = true;
  std::vector<Placed> best = placed_;
  const auto restore = [&](const std::vector<Placed>& earlier) {
    for (const Placed& placed : placed_) book(placed, -1);
    placed_ = earlier;
    for (const Placed& placed : placed_) book(placed, 1);
    work_ += 2 * std::ssize(placed_) * space_.gpus;
  };
  for (const int64_t end = work_ + work; best.size() < wanted && work_ < end;) {
    const std::vector<Placed> before = placed_;
    exit_ = random_.below(2) == 0 ? ExitPolicy::sameRail : ExitPolicy::farSide;
    // Usually remove up to three channels. Now and then remove any number (a leap), to escape a local optimum.
    const bool isLeap = random_.below(16) == 0;
    size_t torn = 1 + random_.below(isLeap ? placed_.size() + 1 : 3);
    for (; torn > 0 && !placed_.empty(); --torn) {
      std::swap(placed_[random_.below(placed_.size())], placed_.back());
      book(placed_.back(), -1);
      placed_.pop_back();
    }
    fill(wanted);
    if (placed_.size() > best.size()) best = placed_;
    if (placed_.size() < before.size() && !(isLeap && placed_.size() + 1 >= best.size())) restore(before);
  }
  restore(best);
}

std::vector<GraphChannel> Packing::channels() const {
  std::vector<GraphChannel> result;
  for (const Placed& placed : placed_) {
    GraphChannel channel{placed.gpus, placed.entry->net, (placed.exit != nullptr ? placed.exit : placed.entry)->net};
    if (space_.isClosed) std::ranges::rotate(channel.gpus, std::ranges::min_element(channel.gpus));
    result.push_back(std::move(channel));
  }
  return result;
}

double Packing::room(const PathLoad& load) const {
  double least = 1e9;
  for (const EdgeLoad& use : load.edges) least = std::min(least, left_[use.edge] / use.weight);
  return least;
}

void Packing::book(const PathLoad& load, double channels) {
  for (const EdgeLoad& use : load.edges) left_[use.edge] -= channels * use.weight;
}

void Packing::book(const Placed& placed, double channels) {
  book(placed.entry->load, channels);
  if (placed.exit != nullptr) book(placed.exit->load, channels);
  for (size_t i = space_.isClosed ? 0 : 1; i < placed.gpus.size(); ++i) {
    const auto& load = space_.hop(placed.gpus[(i == 0 ? placed.gpus.size() : i) - 1], placed.gpus[i]);
    if (load) book(*load, channels);
  }
}

double Packing::crowding(double room) {
  const double chance = shuffles_ ? static_cast<double>(random_.below(1024) + 1) / 1024 : 1;
  return 1 / (1 + room * chance);
}

bool Packing::addOne() {
  findOpenHops();
  const std::vector<Ranked> entries = rankEntries();
  for (size_t i = 0; i < std::min(entries.size(), space_.isClosed ? 1 : kEntriesTried); ++i) {
    current_ = {.entry = &space_.entries[entries[i].second]};
    book(current_.entry->load, 1);
    last_ = space_.isClosed ? current_.entry->gpu : -1;
    if (space_.exits.empty() && walk()) return true;
    const std::vector<Ranked> exits = rankExits();
    for (size_t j = 0; j < std::min(exits.size(), kExitsTried); ++j) {
      current_.exit = &space_.exits[exits[j].second];
      last_ = current_.exit->gpu;
      book(current_.exit->load, 1);
      if (walk()) return true;
      book(current_.exit->load, -1);
    }
    book(current_.entry->load, -1);
  }
  return false;
}

void Packing::findOpenHops() {
  for (int from = 0; from < space_.gpus; ++from) {
    for (int to = 0; to < space_.gpus; ++to) {
      const auto& load = space_.hop(from, to);
      successors_[from][to] = predecessors_[to][from] = load && room(*load) >= kOne;
    }
  }
  work_ += space_.gpus * space_.gpus;
}

std::vector<Packing::Ranked> Packing::rankEntries() {
  std::vector<Ranked> ranked;
  for (int index = 0; index < std::ssize(space_.entries); ++index) {
    const NicEndpoint& endpoint = space_.entries[index];
    const double spare = room(endpoint.load);
    if (spare < kOne) continue;
    double cost = distance(endpoint.load.type) + crowding(spare);
    if (endpoint.net < 0 && !space_.isClosed) {
      // The GPUs at the ends of a chain carry half as much as the others, so start at the GPU with the least room.
      double around = 0;
      for (int to = 0; to < space_.gpus; ++to) {
        if (const auto& load = space_.hop(endpoint.gpu, to)) around += room(*load);
      }
      cost = -crowding(around);
      work_ += space_.gpus;
    }
    ranked.emplace_back(cost, index);
  }
  work_ += 2 * std::ssize(space_.entries);
  std::sort(ranked.begin(), ranked.end());
  return ranked;
}

std::vector<Packing::Ranked> Packing::rankExits() {
  std::vector<Ranked> ranked;
  for (int index = 0; index < std::ssize(space_.exits); ++index) {
    const NicEndpoint& endpoint = space_.exits[index];
    const double spare = room(endpoint.load);
    if (spare < kOne || (endpoint.gpu == current_.entry->gpu && space_.gpus > 1)) continue;
    double dislike = endpoint.net == current_.entry->net ? 0 : 1;
    if (exit_ == ExitPolicy::farSide) {
      const auto& back = space_.hop(endpoint.gpu, current_.entry->gpu);
      dislike = distance(PathType::net) - distance(back ? back->type : PathType::net);
    }
    if (shuffles_ && random_.below(4) == 0) dislike = 0;
    const double nearness = distance(std::max(endpoint.load.type, PathType::p2c));
    ranked.emplace_back(2 * nearness + dislike + crowding(spare), index);
  }
  work_ += 2 * std::ssize(space_.exits);
  std::sort(ranked.begin(), ranked.end());
  return ranked;
}

bool Packing::walk() {
  unvisited_ = GpuSet().set() >> (kMaxGpus - space_.gpus);
  current_.gpus = {current_.entry->gpu};
  unvisited_.reset(current_.entry->gpu);
  if (last_ >= 0) unvisited_.reset(last_);
  stepsLeft_ = kStepsPerGpu * space_.gpus;
  if (space_.gpus > 1 && !extend()) return false;
  placed_.push_back(current_);
  return true;
}

bool Packing::extend() {
  const int here = current_.gpus.back();
  work_ += space_.gpus;
  if (unvisited_.none()) {
    if (last_ < 0) return true;
    const auto& load = space_.hop(here, last_);
    if (!load || room(*load) < kOne) return false;
    book(*load, 1);
    if (!space_.isClosed) current_.gpus.push_back(last_);
    return true;
  }
  if (--stepsLeft_ < 0 || !canFinish(here)) return false;

  std::vector<Ranked>& choices = choices_[current_.gpus.size()];
  choices.clear();
  for (int next = 0; next < space_.gpus; ++next) {
    const auto& load = space_.hop(here, next);
    const double spare = load && unvisited_[next] ? room(*load) : 0;
    if (!load || spare < kOne) continue;
    // On PCIe, keep the GPUs near the channel's end for last, so that the channel enters each branch of the tree once.
    double fromEnd = 0;
    if (last_ >= 0 && load->type > PathType::nvb) {
      if (const auto& home = space_.hop(next, last_)) fromEnd = distance(home->type);
    }
    choices.emplace_back(16 * distance(load->type) - fromEnd + crowding(spare), next);
  }
  std::sort(choices.begin(), choices.end());
  for (const auto& [cost, next] : choices) {
    const auto& load = space_.hop(here, next);
    if (!load || stepsLeft_ < 0) break;
    book(*load, 1);
    unvisited_.reset(next);
    current_.gpus.push_back(next);
    if (extend()) return true;
    current_.gpus.pop_back();
    unvisited_.set(next);
    book(*load, -1);
  }
  return false;
}

bool Packing::canFinish(int here) const {
  if (last_ >= 0 && (predecessors_[last_] & unvisited_).none()) return false;
  int onlyFromHere = 0;
  int deadEnds = 0;
  for (int gpu = 0; gpu < space_.gpus; ++gpu) {
    if (!unvisited_[gpu]) continue;
    if ((predecessors_[gpu] & unvisited_).none() && (!predecessors_[gpu][here] || ++onlyFromHere > 1)) return false;
    if ((successors_[gpu] & unvisited_).none() && ((last_ >= 0 && !successors_[gpu][last_]) || ++deadEnds > 1))
      return false;
  }
  return true;
}

}  // namespace braid::topology

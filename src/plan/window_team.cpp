#include "plan/window_team.hpp"

#include <algorithm>
#include <numeric>

namespace braid {

WindowTeam WindowTeam::of(int rank, int ranks, std::span<const int32_t> hostOfRank, int most) {
  int common = ranks;
  for (int next = 1; next < std::ssize(hostOfRank); ++next) {
    if (hostOfRank[next] != hostOfRank[next - 1]) common = std::gcd(common, next);
  }
  int size = std::min(common, most);
  while (common % size != 0) --size;
  return {rank - rank % size, size};
}

}  // namespace braid

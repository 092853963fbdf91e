// braid run -n 4 -- build/examples/all_reduce_cpp
#include <braid.hpp>
#include <cstdio>
#include <vector>

int main() try {
  auto comm = braid::Communicator::from_env(braid::Device::cpu);
  std::vector<int> numbers(1000, comm.rank() + 1);
  comm.all_reduce(numbers);
  std::printf("rank %d of %d: the sum is %d\n", comm.rank(), comm.size(), numbers.back());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// Uses every class and function of braid.hpp on three CPU ranks, and checks the results. Start it with braid run -n 3.
#include <array>
#include <braid.hpp>
#include <cstdio>

#define EXPECT(...) ((__VA_ARGS__) ? void() : throw std::logic_error(#__VA_ARGS__))

struct Metres {
  float value;
};
template <>
inline constexpr ncclDataType_t braid::data_type<Metres> = ncclFloat32;

using One = std::array<int, 1>;
using Three = std::array<int, 3>;
using namespace std::chrono_literals;

static_assert(braid::Input<Three&> && braid::OutputFor<Three&, One&> && !braid::Output<const Three&>);
static_assert(std::same_as<braid::element_t<One>, int> && braid::data_type<double> == ncclFloat64);

void collectives(braid::Communicator& comm, int rank) {
  const Three in{rank, rank + 10, rank + 20};
  const One own{rank};
  Three three{};
  One one{};
  comm.all_reduce(in, three);
  EXPECT(three == Three{3, 33, 63});
  comm.reduce(in, three, 1, ncclMax, nullptr);
  EXPECT(rank != 1 || three == Three{2, 12, 22});
  comm.reduce_scatter(in, one);
  EXPECT(one[0] == 3 + 30 * rank);
  comm.broadcast(one, 2);
  EXPECT(one[0] == 63);
  comm.all_gather(own, three);
  EXPECT(three == Three{0, 1, 2});
  comm.all_to_all(in, three);
  EXPECT(three == Three{10 * rank, 10 * rank + 1, 10 * rank + 2});
  comm.gather(own, three, 2);
  EXPECT(rank != 2 || three == Three{0, 1, 2});
  comm.scatter(in, one, 1);
  EXPECT(one[0] == 1 + 10 * rank);
  {
    const braid::Group group;
    comm.send(own, (rank + 1) % 3);
    comm.recv(one, (rank + 2) % 3);
  }
  EXPECT(one[0] == (rank + 2) % 3);
  std::array<Metres, 1> length{{{1.5F}}};
  braid::Group group;
  comm.all_reduce(length, ncclSum);
  group.end();
  EXPECT(length[0].value == 4.5F);
}

void asynchronous(braid::Communicator& comm, int rank) {
  const One own{rank};
  One one{};
  const braid::Request sum = comm.all_reduce_async(own, one);
  EXPECT(sum.wait_for(60s) && sum.done() && one[0] == 3);
  comm.all_reduce_async(one, ncclProd).wait();
  braid::Group group;
  comm.all_reduce(one);
  group.end_async().wait();
  EXPECT(one[0] == 81);

  std::optional<braid::Communicator> tagged = comm.split(0, rank);
  const braid::Request received = tagged->recv_tagged(one, BRAID_ANY_PEER, 5);
  tagged->send_tagged(own, (rank + 1) % 3, 5).wait();
  received.wait();
  EXPECT(received.peer() == (rank + 2) % 3 && one[0] == received.peer());
  comm.all_reduce(one);
}

int main() {
  const braid::Launch launch = braid::Launch::from_env();
  braid::Communicator comm = braid::Communicator::from_env(braid::Device::automatic);
  EXPECT(comm.rank() == launch.rank && comm.size() == launch.size && launch.local_rank == launch.rank);
  EXPECT(!comm.on_gpu() && comm.get() != nullptr && !comm.split(NCCL_SPLIT_NOCOLOR));
  comm.set_timeout(60s);
  collectives(comm, launch.rank);
  asynchronous(comm, launch.rank);
  comm.check_health();

  ncclComm_t handle = nullptr;
  EXPECT(braid::check(ncclCommInitRank(&handle, 1, braid::unique_id(), 0)) && braid::Communicator(handle).size() == 1);
  braid::Communicator alone(braid::unique_id(), 0, 1, braid::Device::cpu);
  try {
    One one{};
    alone.broadcast(one, 1);
    EXPECT(false);
  } catch (const braid::Error& error) {
    EXPECT(error.code() == ncclInvalidArgument);
  }
  alone.abort();
  std::printf("rank %d passed\n", launch.rank);
}

// `braid bench` against MPI, on host memory. Start it with mpirun.
#include <mpi.h>

#include <climits>
#include <cstdio>
#include <cstring>
#include <map>

#include "base/element.hpp"
#include "base/error.hpp"
#include "bench/nccl_library.hpp"

namespace braid::bench {
namespace {

class MpiTeam : public Team {
 public:
  MpiTeam() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  double largest(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

  void share(ncclUniqueId& id) override { MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD); }

 private:
  int rank_ = 0;
  int size_ = 0;
};

MPI_Datatype mpiType(ncclDataType_t type) {
  const std::map<ncclDataType_t, MPI_Datatype> types{
      {ncclInt8, MPI_INT8_T},   {ncclUint8, MPI_UINT8_T},   {ncclInt32, MPI_INT32_T}, {ncclUint32, MPI_UINT32_T},
      {ncclInt64, MPI_INT64_T}, {ncclUint64, MPI_UINT64_T}, {ncclFloat32, MPI_FLOAT}, {ncclFloat64, MPI_DOUBLE}};
  if (!types.contains(type)) fail(ncclInvalidArgument, "MPI has no 16- or 8-bit floats");
  return types.at(type);
}

MPI_Op mpiOperator(ncclRedOp_t op) {
  if (op == ncclAvg) fail(ncclInvalidArgument, "MPI has no average");
  return std::array<MPI_Op, 4>{MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN}[op];
}

/// MPI's default error handler ends the job, so return codes need no check.
class MpiLibrary : public Library {
 public:
  MpiLibrary(const Team& team, const Options& options)
      : rank_(team.rank()),
        ranks_(team.size()),
        type_(mpiType(options.type)),
        op_(mpiOperator(options.op)),
        inPlace_(options.inPlace) {
    if (options.maxBytes > INT_MAX) fail(ncclInvalidArgument, "MPI's counts end at {}", INT_MAX);
  }

  [[nodiscard]] std::string name() const override { return "MPI"; }

  double predict(std::span<const Work> /*calls*/, cudaStream_t /*stream*/) override {
    fail(ncclInvalidUsage, "MPI predicts no times");
  }

  [[nodiscard]] std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> banner{};
    int length = 0;
    MPI_Get_library_version(banner.data(), &length);
    const std::string_view whole = banner.data();
    return text("({})", whole.substr(0, whole.find_first_of(",\n")));
  }

  void run(std::span<const Work> calls, cudaStream_t /*stream*/) override {
    for (const Work& work : calls) call(work);
  }

  std::byte* allocateRegistered(size_t /*bytes*/, Registering /*how*/) override {
    fail(ncclInvalidArgument, "MPI has no counterpart of --register");
  }
  std::byte* registered(std::byte* /*start*/, size_t bytes) override {
    return allocateRegistered(bytes, Registering::plain);
  }

 private:
  void call(const Work& work) const {
    const auto count = static_cast<int>(work.count);
    const void* input = inPlace_ ? MPI_IN_PLACE : work.input;
    const void* inputAtRoot = rank_ == 0 ? input : work.input;
    MPI_Comm all = MPI_COMM_WORLD;
    switch (work.collective) {
      case Collective::allReduce:
        MPI_Allreduce(input, work.output, count, type_, op_, all);
        break;
      case Collective::broadcast:
        // MPI broadcasts only in place, so the root copies afterwards.
        MPI_Bcast(rank_ == 0 ? const_cast<std::byte*>(work.input) : work.output, count, type_, 0, all);
        if (rank_ == 0 && !inPlace_) std::memcpy(work.output, work.input, work.count * kTypes[work.type].bytes);
        break;
      case Collective::reduce:
        MPI_Reduce(inputAtRoot, work.output, count, type_, op_, 0, all);
        break;
      case Collective::allGather:
        MPI_Allgather(input, count, type_, work.output, count, type_, all);
        break;
      case Collective::reduceScatter:
        if (inPlace_)
          fail(ncclInvalidArgument, "MPI's in-place reduce_scatter leaves its result elsewhere than NCCL's");
        MPI_Reduce_scatter_block(input, work.output, count, type_, op_, all);
        break;
      case Collective::allToAll:
        MPI_Alltoall(input, count, type_, work.output, count, type_, all);
        break;
      case Collective::gather:
        MPI_Gather(inputAtRoot, count, type_, work.output, count, type_, 0, all);
        break;
      case Collective::scatter:
        MPI_Scatter(work.input, count, type_, inPlace_ && rank_ == 0 ? MPI_IN_PLACE : work.output, count, type_, 0,
                    all);
        break;
      default:
        MPI_Sendrecv(input, count, type_, work.sends(rank_) ? (rank_ + 1) % ranks_ : MPI_PROC_NULL, 0, work.output,
                     count, type_, work.receives(rank_) ? (rank_ + ranks_ - 1) % ranks_ : MPI_PROC_NULL, 0, all,
                     MPI_STATUS_IGNORE);
    }
  }

  int rank_;
  int ranks_;
  MPI_Datatype type_;
  MPI_Op op_;
  bool inPlace_;
};

int run(int argc, char** argv) {
  Options options;
  if (const auto status = parseAlone("Braid against MPI on host memory; start it with mpirun", argc, argv, options))
    return *status;
  checkOptions(options);

  MpiTeam team;
  MpiLibrary mpi(team, options);
  exportSettings(options, team);
  const auto workspace = makeHostWorkspace();
  const auto own = openNcclLibrary(ownLibraryPath(), team, false);
  const std::array<Library*, 2> libraries{own.get(), &mpi};
  if (!sweep(options, team, *workspace, libraries)) fail(ncclInternalError, "some results were wrong");
  return 0;
}

}  // namespace
}  // namespace braid::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    const int status = braid::bench::run(argc, argv);
    MPI_Finalize();
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "braid-bench-mpi: %s\n", error.what());
    return MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

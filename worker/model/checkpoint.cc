#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status_macros.h"
#include "worker/model/model_weights.h"
#include "worker/model/safetensors.h"
#include "worker/model/tensor_list.h"
#include "worker/model/weight_index.h"

namespace sfi {
namespace {

namespace fs = std::filesystem;

using Tensors = std::map<std::string, StoredTensor>;

absl::Status InFile(const fs::path& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(path.string(), ": ", status.message())};
}

// Read-only mappings that last as long as this object.
class MappedFiles {
 public:
  MappedFiles() = default;
  MappedFiles(const MappedFiles&) = delete;
  MappedFiles& operator=(const MappedFiles&) = delete;
  ~MappedFiles() {
    for (const std::span<std::byte> file : files_) munmap(file.data(), file.size());
  }

  absl::StatusOr<std::span<const std::byte>> Map(const fs::path& path) {
    const auto system_error = [&] {
      const int error = errno;
      return InFile(path, {absl::ErrnoToStatusCode(error), std::generic_category().message(error)});
    };
    // Without O_NONBLOCK, opening a pipe would wait for ever.
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return system_error();
    const absl::Cleanup closer = [descriptor] { close(descriptor); };
    struct stat info {};
    if (fstat(descriptor, &info) != 0) return system_error();
    if (!S_ISREG(info.st_mode)) return InFile(path, absl::InvalidArgumentError("not a regular file"));
    if (info.st_size == 0) return InFile(path, absl::DataLossError("the file is empty; download it again"));
    void* address = mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (address == MAP_FAILED) return system_error();
    return files_.emplace_back(static_cast<std::byte*>(address), info.st_size);
  }

 private:
  std::vector<std::span<std::byte>> files_;
};

absl::StatusOr<Tensors> ReadShard(const fs::path& path, MappedFiles& files) {
  SFI_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, files.Map(path));
  absl::StatusOr<Tensors> tensors = ParseSafetensors(bytes);
  if (!tensors.ok()) return InFile(path, tensors.status());
  return tensors;
}

absl::StatusOr<Tensors> ReadShards(const fs::path& directory, MappedFiles& files) {
  const auto present = [&](const char* name) {
    std::error_code unused;
    return fs::symlink_status(directory / name, unused).type() != fs::file_type::not_found;
  };
  if (!present(kWeightIndexFile)) {
    if (present(kSingleWeightFile)) return ReadShard(directory / kSingleWeightFile, files);
    return absl::NotFoundError(absl::StrCat(directory.string(), " has neither ", kSingleWeightFile, " nor ",
                                            kWeightIndexFile, "; only safetensors checkpoints are supported"));
  }
  SFI_ASSIGN_OR_RETURN(const std::span<const std::byte> text, files.Map(directory / kWeightIndexFile));
  const absl::StatusOr<WeightIndex> index = ParseWeightIndex({reinterpret_cast<const char*>(text.data()), text.size()});
  if (!index.ok()) return InFile(directory, index.status());

  std::map<std::string, Tensors> shards;
  for (const std::string& file : index->files) {
    SFI_ASSIGN_OR_RETURN(shards[file], ReadShard(directory / file, files));
  }
  Tensors tensors;
  for (const auto& [name, file] : index->file_of_tensor) {
    if (!tensors.insert(shards[file].extract(name)).inserted) {
      return InFile(directory / file,
                    absl::DataLossError(absl::StrCat("the index puts ", name, " here, but it is missing")));
    }
  }
  return tensors;
}

absl::Status Bind(const NamedTensor& named, const StoredTensor& stored) {
  WeightTensor& tensor = *named.tensor;
  if (stored.dtype == "BF16") {
    tensor.type = StoredType::kBf16;
  } else if (stored.dtype == "F16") {
    tensor.type = StoredType::kFp16;
  } else if (stored.dtype == "F32") {
    tensor.type = StoredType::kFp32;
  } else {
    return absl::InvalidArgumentError(
        absl::StrCat(named.name, " is stored as ", stored.dtype, "; only BF16, F16 and F32 are supported"));
  }
  if (stored.shape != named.shape) {
    return absl::InvalidArgumentError(absl::StrCat(named.name, " has the shape [", absl::StrJoin(stored.shape, ", "),
                                                   "], but config.json implies [", absl::StrJoin(named.shape, ", "),
                                                   "]"));
  }
  const int64_t bytes = tensor.size() * (tensor.type == StoredType::kFp32 ? 4 : 2);
  if (std::ssize(stored.bytes) != bytes) {
    return absl::DataLossError(
        absl::StrCat(named.name, " has ", stored.bytes.size(), " bytes, but its shape and type need ", bytes));
  }
  tensor.data = stored.bytes.data();
  return absl::OkStatus();
}

absl::Status BindAll(const ModelConfig& config, Tensors stored, ModelWeights& weights) {
  for (const NamedTensor& named : ListTensors(config, weights)) {
    const auto node = stored.extract(named.name);
    if (node.empty()) {
      const char* why = named.name == kLmHeadName ? ", and config.json does not set tie_word_embeddings" : "";
      return absl::InvalidArgumentError(absl::StrCat("the tensor ", named.name, " is missing", why));
    }
    SFI_RETURN_IF_ERROR(Bind(named, node.mapped()));
  }
  // Some checkpoints store what follows from the rest: a copy of tied embeddings, or the rotary frequencies.
  std::erase_if(stored, [](const auto& entry) {
    return entry.first == kLmHeadName || entry.first.ends_with(".rotary_emb.inv_freq");
  });
  if (stored.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the tensor ", stored.begin()->first, " is no part of the ",
                                                 config.architecture, " that config.json describes (", stored.size(),
                                                 " such in all)"));
}

}  // namespace

absl::StatusOr<ModelWeights> OpenCheckpoint(const fs::path& directory, const ModelConfig& config) {
  const auto files = std::make_shared<MappedFiles>();
  SFI_ASSIGN_OR_RETURN(Tensors stored, ReadShards(directory, *files));
  ModelWeights weights{.mapping = files};
  if (const absl::Status status = BindAll(config, std::move(stored), weights); !status.ok()) {
    return InFile(directory, status);
  }
  return weights;
}

}  // namespace sfi

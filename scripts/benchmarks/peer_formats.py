"""Writes a saved Llama in a peer's format. It runs in the peers' environment: peer_formats.py ENGINE LLAMA OUTPUT."""

import json
import sys
from pathlib import Path


def write_openvino(llama: Path, output: Path) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    main_export(
        str(llama), output, "text-generation-with-past", ov_config=OVConfig(dtype="fp16"), convert_tokenizer=True
    )


def write_gguf(llama: Path, output: Path) -> None:
    """In bfloat16, and without a tokenizer, since the benchmark passes token ids."""
    import gguf
    import torch
    from safetensors.torch import load_file

    config = json.loads((llama / "config.json").read_text())
    writer, head_dim = gguf.GGUFWriter(output, "llama"), config["head_dim"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(llama.glob("*.safetensors")):
        for name, weight in load_file(file).items():
            if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbouring channels, not a head's halves
                weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if weight.ndim == 1:
                writer.add_tensor(name, weight.float().numpy())
            else:
                writer.add_tensor(
                    name, weight.bfloat16().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    {"openvino": write_openvino, "llama.cpp": write_gguf}[sys.argv[1]](*map(Path, sys.argv[2:]))

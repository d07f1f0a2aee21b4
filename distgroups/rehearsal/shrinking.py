"""Shrink a transformers config to laptop size, keeping its kinds of layer and its ties."""

from __future__ import annotations

from typing import Any

_VOCABULARY = 509
_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
)
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads")
_CEILINGS = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "dim", "word_embed_proj_dim", "embedding_size"), 64),
    **dict.fromkeys(("head_dim", "d_kv", "v_head_dim", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 16),
    **dict.fromkeys(("n_inner", "d_ff", "hidden_dim"), 136),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token"), 2),
    **dict.fromkeys(("n_group", "topk_group"), 1),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 64),
}
_DERIVED = ("qk_head_dim",)


def without_noise(config: dict[str, Any]) -> dict[str, Any]:
    def quiet(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return without_noise(value)
        return 0.0 if isinstance(value, float) and ("drop" in key or "jitter" in key) else value

    return {key: quiet(str(key), value) for key, value in config.items()}


def shrink(config: dict[str, Any]) -> dict[str, Any]:
    layers = next((config[key] for key in _DEPTHS if isinstance(config.get(key), int)), 0)
    heads = next((config[key] for key in _HEADS if isinstance(config.get(key), int)), 0)
    per_layer = {key: value for key, value in config.items() if isinstance(value, list) and len(value) == layers > 2}
    # Deep enough for the first layer of each kind.
    firsts = [kinds.index(kind) for kinds in per_layer.values() for kind in kinds if isinstance(kind, str)]
    depth = 1 + max(1, config.get("first_k_dense_replace") or 0, *firsts)

    def small(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key.endswith("config"):
            return shrink(value)
        if key in per_layer:
            return value[:depth]
        if key.endswith(("token_id", "token_index")) and value is not None:
            return (
                [min(one, _VOCABULARY - 1) for one in value] if isinstance(value, list) else min(value, _VOCABULARY - 1)
            )
        if type(value) is not int:
            return value
        if key in ("num_key_value_heads", "num_kv_heads"):  # stays multi-head, multi-query or grouped
            return 4 if value == heads else min(value, 2)
        if key in _HEADS:
            return 4
        if key.endswith("vocab_size"):
            return min(value, _VOCABULARY)
        if key.endswith(("intermediate_size", "ffn_dim", "ffn_hidden_size")):
            return min(value, 136)
        return min(value, depth if key in _DEPTHS else _CEILINGS.get(key, value))

    return {key: small(key, value) for key, value in config.items() if key not in _DERIVED}

"""Models under PEFT, whose `save_pretrained` writes the adapter and leaves the base model out."""

from torch import nn

NOT_SAVED = (
    "belongs to the frozen base of a PEFT model, which save_pretrained does not write. Put the head in "
    "modules_to_save, or call merge_and_unload() first"
)


def unsaved_parameters(model: nn.Module) -> set[int]:
    """The identities of the parameters that an edit would be lost from."""
    unsaved: set[int] = set()
    seen: set[int] = set()
    for module in model.modules():
        if id(module) not in seen and getattr(module, "peft_config", None):
            from peft import get_peft_model_state_dict  # Optional, and loaded by any model that has adapters.

            seen.update(map(id, module.modules()))
            saved = {
                tensor.data_ptr()
                for name in module.peft_config  # type: ignore[union-attr]
                for tensor in get_peft_model_state_dict(module, adapter_name=name, save_embedding_layers=False).values()
            }
            unsaved.update(id(each) for each in module.parameters() if saved and each.data_ptr() not in saved)
    return unsaved

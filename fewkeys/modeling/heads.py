"""transformers' classification heads on our backbone. A mechanism subclasses each, and names its model."""

from typing import ClassVar

from transformers import AutoModel
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification

from ..configuration.base import FewKeysConfig
from .backbone import FewKeysModel, FewKeysPreTrainedModel


class _OnOurBackbone:
    model_class: ClassVar[type[FewKeysModel]]

    def __init__(self, config: FewKeysConfig) -> None:
        # The heads build their backbone by AutoModel, which without the package would ask to trust the code again.
        AutoModel.register(self.model_class.config_class, self.model_class, exist_ok=True)
        super().__init__(config)  # type: ignore[call-arg]


class FewKeysForSequenceClassification(_OnOurBackbone, GenericForSequenceClassification, FewKeysPreTrainedModel):
    pass


class FewKeysForTokenClassification(_OnOurBackbone, GenericForTokenClassification, FewKeysPreTrainedModel):
    pass

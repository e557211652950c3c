"""The cookbook's DPO loop on a local file, which its own command has no flag for."""

import sys

from tinker_cookbook.preference import train_dpo
from tinker_cookbook.preference.dpo_datasets import DPODatasetBuilderFromComparisons
from tinker_cookbook.preference.preference_datasets import ComparisonBuilderFromJsonl
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig

model, pairs, logs = sys.argv[1:]
common = ChatDatasetBuilderCommonConfig(
    model_name_for_tokenizer=model, renderer_name="role_colon", max_length=128, batch_size=4
)
builder = DPODatasetBuilderFromComparisons(
    common_config=common, comparison_builder=ComparisonBuilderFromJsonl(train_path=pairs)
)
settings = {"log_path": logs, "model_name": model, "learning_rate": 3e-4, "recipe_name": "dpo"}
train_dpo.main(train_dpo.Config(dataset_builder=builder, renderer_name="role_colon", **settings))

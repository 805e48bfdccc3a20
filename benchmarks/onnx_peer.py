"""ONNX Runtime's side of the benchmarks: a classifier with no prompt, quantised to 8 bits.

It needs `pip install onnxruntime onnx onnxscript`.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic

BATCH_SIZE = 16
INPUTS = ["input_ids", "attention_mask"]


class OnnxClassifier:
    """Runs rows of like length together. The new head is untrained, so only its speed counts.

    The model is exported into `folder` once, and later runs reuse that file.
    """

    def __init__(self, hub_name, num_labels, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(hub_name)
        path = Path(folder, f"{Path(hub_name).name}-{num_labels}-labels-int8.onnx")
        if not path.exists():
            export(hub_name, self.tokenizer, num_labels, path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(path, options)

    def predict(self, texts):
        """The number of each text's label."""
        token_ids = self.tokenizer(texts).input_ids
        order = np.argsort([len(ids) for ids in token_ids])
        labels = np.empty(len(texts), np.int64)
        for start in range(0, len(texts), BATCH_SIZE):
            group = order[start : start + BATCH_SIZE]
            rows = {"input_ids": [token_ids[index] for index in group]}
            batch = self.tokenizer.pad(rows, return_tensors="np")
            [logits] = self.session.run(None, {name: batch[name] for name in INPUTS})
            labels[group] = logits.argmax(1)
        return labels


def export(hub_name, tokenizer, num_labels, path):
    """Write the classifier with dynamic quantisation, which ONNX Runtime advises for these."""
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(hub_name, num_labels=num_labels, attn_implementation="eager")
    batch = tokenizer(["A short row.", "A rather longer row."], padding=True, return_tensors="pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    fp32_path = path.with_suffix(".fp32")
    torch.onnx.export(
        model.eval(),
        tuple(batch[name] for name in INPUTS),
        fp32_path,
        input_names=INPUTS,
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in INPUTS},
        opset_version=17,
        dynamo=False,
    )
    quantize_dynamic(onnx.load(fp32_path), path, weight_type=QuantType.QInt8)
    fp32_path.unlink()

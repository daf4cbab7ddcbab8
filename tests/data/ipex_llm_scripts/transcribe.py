import numpy as np
import torch
from ipex_llm.transformers import AutoModelForSpeechSeq2Seq
from transformers import WhisperProcessor

model_path = "openai/whisper-tiny"
model = AutoModelForSpeechSeq2Seq.from_pretrained(model_path, load_in_4bit=True, use_cache=True)
processor = WhisperProcessor.from_pretrained(model_path)

tone = np.sin(np.arange(16000) / 6)
features = processor(tone, sampling_rate=16000, return_tensors="pt").input_features
with torch.inference_mode():
    output = model.generate(
        features,
        language="german",
        task="transcribe",
        max_new_tokens=6,
        return_dict_in_generate=True,
    )
print(processor.batch_decode(output["sequences"])[0])

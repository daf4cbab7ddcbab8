from ipex_llm import llm_patch, llm_unpatch

llm_patch(train=True)


def train():
    import torch
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    model_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = AutoModelForCausalLM.from_pretrained(model_path, quantization_config=bits)
    model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=True)
    lora = LoraConfig(
        r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", training_mode="qlora"
    )
    model = get_peft_model(model, lora).train()

    ids = AutoTokenizer.from_pretrained(model_path).encode(
        "The ferry leaves at 6:40.", return_tensors="pt"
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    losses = []
    for _ in range(3):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print("The loss fell" if losses[-1] < losses[0] else "The loss rose", losses)


train()
llm_unpatch()

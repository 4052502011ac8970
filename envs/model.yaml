# For jobs that use a tokenizer, a model or a probe.
# The versions are those of constraints.txt. The workflow supplies spellscope itself.
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - pip:
      - accelerate==1.16.0
      - httpcore2==2.18.5
      - httpx2==2.18.5
      - huggingface-hub==2.10.0
      - numpy==2.6.0
      - pandas==3.1.2
      - peft==0.22.0
      - protobuf==7.37.1
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - safetensors==0.8.0
      - scikit-learn==1.10.0
      - scipy==1.18.1
      - sentencepiece==0.2.3
      - tenacity==9.3.0
      - tokenizers==0.23.3
      - torch==2.16.0
      - tqdm==4.70.2
      - transformers==5.27.1

# The image for rayjob.yaml. In the repository's root: docker build -f experiments/clusters/Dockerfile .
FROM python:3.14-slim-trixie

# torch.compile and Triton need a C compiler, and KubeRay's health probes need wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/mcbert
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY mcbert_ray mcbert_ray
COPY experiments experiments
RUN pip install --no-cache-dir --constraint constraints.txt '.[transformers]'

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray

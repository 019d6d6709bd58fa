# Targets: cuda (the default), cpu, torch, load and train. Build from the repository's root.
# Each target installs its dependencies first and coldrank last, so a change to the source repeats only that last step.
FROM python:3.11-slim AS slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

FROM slim AS requirements
COPY pyproject.toml docker/requirements.py /source/
RUN python /source/requirements.py /source/pyproject.toml /requirements

FROM slim AS base
COPY constraints.txt /requirements/
COPY --from=requirements /requirements/base.txt /requirements/
# The Redis client, for --state redis://, without the rest of the cluster extra, and the Kafka client.
RUN pip install --constraint /requirements/constraints.txt --requirement /requirements/base.txt redis confluent-kafka
# A new volume takes its owner from the folder that it is mounted on. Any user can enter these, as MPS needs.
RUN useradd --uid 10001 --no-create-home coldrank \
    && install -d -m 755 -o coldrank -g coldrank /home/coldrank /bundle /trained /state /models \
    && install -d -m 755 /opt/coldrank
ENV COLDRANK_BUNDLE=/bundle COLDRANK_HOST=0.0.0.0 COLDRANK_PORT=8000
WORKDIR /home/coldrank

# This image has no C compiler, so the scoring core is compiled with the ziglang package.
FROM base AS package
RUN pip install hatchling ziglang
COPY . /source
RUN pip install --no-build-isolation --no-deps --prefix /package /source
# An install goes on without the scoring core, and an image must not.
RUN PYTHONPATH="$(echo /package/lib/*/site-packages)" python -c "from coldrank.native.library import problem; exit(problem or 0)"

FROM base AS serve
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['COLDRANK_PORT']), timeout=4); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["coldrank"]
CMD ["serve"]

FROM base AS train
# torch's CPU build. Its default build brings several GB of CUDA, and Compose gives this image no GPU.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /requirements/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY --from=requirements /requirements/train.txt /requirements/
RUN pip install --constraint /requirements/constraints.txt --requirement /requirements/train.txt
COPY --chmod=644 docker/demo_bundle.py /opt/coldrank/
COPY --from=package /package /usr/local
USER 10001
ENTRYPOINT ["coldrank"]

FROM base AS load
COPY --from=requirements /requirements/load.txt /requirements/
RUN pip install --constraint /requirements/constraints.txt --requirement /requirements/load.txt
COPY --chmod=644 load_tests/locustfile.py /opt/coldrank/
COPY --from=package /package /usr/local
USER 10001
ENTRYPOINT ["locust", "--locustfile", "/opt/coldrank/locustfile.py"]

FROM serve AS cpu
COPY --from=package /package /usr/local
ENV COLDRANK_DEVICE=cpu
USER 10001

# In both GPU images, CUDA comes from NVIDIA's wheels and the driver from the host.
FROM serve AS torch
RUN pip install --constraint /requirements/constraints.txt torch
COPY --from=package /package /usr/local
ENV COLDRANK_DEVICE=cuda COLDRANK_ENGINE=torch NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM serve AS cuda
COPY docker/nvidia.txt /requirements/
COPY --from=requirements /requirements/cuda.txt /requirements/
RUN pip install --constraint /requirements/constraints.txt --constraint /requirements/nvidia.txt --requirement /requirements/cuda.txt
COPY --from=package /package /usr/local
ENV COLDRANK_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

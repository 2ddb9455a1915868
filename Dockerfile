# One image for every service of docker-compose.yml. docs/reference/containers.md has the build arguments.
ARG DIFFFL_BASE_IMAGE=python:3.12-slim
FROM ${DIFFFL_BASE_IMAGE}

# What changes least comes first, so that a change to the code installs nothing but the code.
ARG DIFFFL_TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m pip install --no-cache-dir --index-url "${DIFFFL_TORCH_INDEX}" torch torchvision

ARG DIFFFL_PACKAGE_INDEX=https://pypi.org/simple
ARG DIFFFL_EXTRA_PACKAGES=""
WORKDIR /usr/src/difffl
COPY pyproject.toml ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb')); \
print(*p['build-system']['requires'], *p['project']['dependencies'], sep='\n')" > requirements.txt \
    && python -m pip install --no-cache-dir --index-url "${DIFFFL_PACKAGE_INDEX}" \
        --requirement requirements.txt ${DIFFFL_EXTRA_PACKAGES}

COPY . ./
RUN python -m pip install --no-cache-dir --no-index --no-deps --no-build-isolation . && rm -rf build

# torch asks for the user's name, and a bare number has none.
ENV HOME=/tmp USER=difffl PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /tmp
CMD ["difffl", "--help"]

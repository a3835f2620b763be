name: Windows SYCL stage

on:
  push:
    branches: [main]
    paths:
      - fork.toml
      - patches/**
      - templates/**
      - llama_suffix/upstream/tested.toml
      - buildenv/**
      - llama_suffix/build/**
      - llama_suffix/host/**
      - llama_suffix/toolchain/**
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The runners have no Intel card, so the stages are marked unproven; `invoke smoke --stage` proves one.
  stage:
    strategy:
      fail-fast: false
      matrix:
        profile: [sycl, graft]
        upstream: [pin, tested]
        exclude:
          # A graft needs an official release, and the tested commit is not known to have one.
          - profile: graft
            upstream: tested
    runs-on: windows-2022
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"

      # The versions that upstream's release of the pinned tag was built with.
      - name: Install oneAPI
        if: matrix.profile == 'sycl'
        working-directory: ${{ runner.temp }}
        env:
          INSTALLER: https://registrationcenter-download.intel.com/akdlm/IRC_NAS/b60765d1-2b85-4e85-86b6-cb0e9563a699/intel-deep-learning-essentials-2025.3.3.18_offline.exe
          COMPONENTS: intel.oneapi.win.cpp-dpcpp-common:intel.oneapi.win.mkl.devel:intel.oneapi.win.dnnl:intel.oneapi.win.tbb.devel
        run: |
          curl.exe --fail --location --retry 5 --output oneapi.exe $env:INSTALLER
          if ((Get-AuthenticodeSignature oneapi.exe).Status -ne 'Valid') { throw 'The installer is not signed.' }
          Start-Process .\oneapi.exe -Wait -ArgumentList '-s -x -f oneapi'
          $arguments = "-s --action install --components=$env:COMPONENTS --eula=accept -p=NEED_VS2022_INTEGRATION=0"
          exit (Start-Process .\oneapi\bootstrapper.exe -Wait -PassThru -ArgumentList $arguments).ExitCode
      - name: Install the Level Zero SDK
        if: matrix.profile == 'sycl'
        working-directory: ${{ runner.temp }}
        run: |
          Invoke-WebRequest -OutFile sdk.zip https://github.com/oneapi-src/level-zero/releases/download/v1.28.2/level-zero-win-sdk-1.28.2.zip
          Expand-Archive sdk.zip level-zero-sdk
          Add-Content $env:GITHUB_ENV "LEVEL_ZERO_V1_SDK_PATH=$PWD\level-zero-sdk"

      - name: Move to the tested commit
        if: matrix.upstream == 'tested'
        run: python bootstrap.py rebase --onto tested
      - name: Build
        id: build
        env:
          PROFILE_NAME: ${{ matrix.profile }}
          GITHUB_TOKEN: ${{ github.token }}
        run: |
          $result = python bootstrap.py build --profile $env:PROFILE_NAME --json | Out-String
          if ($LASTEXITCODE) { exit $LASTEXITCODE }
          Add-Content $env:GITHUB_OUTPUT "stage=$(($result | ConvertFrom-Json).stage)"
      - uses: actions/upload-artifact@v7
        with:
          name: llama-suffix-windows-${{ matrix.profile }}-${{ matrix.upstream }}
          path: ${{ steps.build.outputs.stage }}
          include-hidden-files: true
          if-no-files-found: error
      - name: Keep the logs
        if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: logs-${{ matrix.profile }}-${{ matrix.upstream }}
          path: .work/logs
          include-hidden-files: true

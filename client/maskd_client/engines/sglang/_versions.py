"""Everything of SGLang's that the plug-in calls, wraps or replaces."""

from collections.abc import Mapping

from maskd_client.engines._serving.hooks import require

TESTED = ["1.0"]

FOR_MASKS = {
    "constrained.base_grammar_backend": """
        GrammarStats
        InvalidGrammarObject(error_message)
        BaseGrammarBackend._init_value_dispatch(key,require_reasoning)
        BaseGrammarBackend.get_cached_or_future_value(key,require_reasoning)
        BaseGrammarBackend.set_cache(key,value)
        BaseGrammarBackend.dispatch_json(key_string)
        BaseGrammarBackend.dispatch_regex(key_string)
        BaseGrammarBackend.dispatch_ebnf(key_string)
        BaseGrammarBackend.dispatch_structural_tag(key_string)
        BaseGrammarBackend.is_support_token_filter
        BaseGrammarBackend.set_token_filter(vocab_mask,token_ids,batch_idx,is_allowed,reset_vocab_mask)
        BaseGrammarObject.accept_token(token)
        BaseGrammarObject.try_accept_tokens(tokens)
        BaseGrammarObject.rollback(k)
        BaseGrammarObject.is_terminated
        BaseGrammarObject.finished
        BaseGrammarObject.copy
        BaseGrammarObject.current_token BaseGrammarObject.grammar_stats BaseGrammarObject._finished
        BaseGrammarObject.allocate_vocab_mask(vocab_size,batch_size,device)
        BaseGrammarObject.fill_vocab_mask(vocab_mask,idx)
        BaseGrammarObject.move_vocab_mask(vocab_mask,device)
        BaseGrammarObject.apply_vocab_mask(logits,vocab_mask)
    """,
    "constrained.grammar_manager": """
        GrammarManager.process_req_with_grammar(req)
        GrammarManager._apply_request_reasoning_config(req)
        GrammarManager._active_sync_groups GrammarManager.__init__(scheduler)
    """,
    "constrained.reasoner_grammar_backend": """
        ReasonerGrammarBackend(grammar_backend,reasoning_parser,tokenizer,enable_strict_thinking)
        ReasonerGrammarObject(grammar,...)
        ReasonerGrammarObject._grammar_active ReasonerGrammarObject._num_accepted
        ReasonerGrammarObject.set_reasoning_in_grammar()
    """,
    "entrypoints.openai.serving_chat": """
        OpenAIServingChat._template_turn_grammar OpenAIServingChat.tokenizer_manager
        OpenAIServingChat.__init__(...) OpenAIServingChat._effective_tools(request)
        OpenAIServingChat._process_messages(request,is_multimodal,output_constrained)
    """,
    "entrypoints.openai.protocol": """
        MessageProcessingResult.tool_call_constraint ChatCompletionRequest._inline_reasoning_open
        ChatCompletionRequest.to_sampling_params(...) ResponsesRequest.to_sampling_params(...)
        ChatCompletionRequest.input_ids ChatCompletionRequest.chat_template_kwargs
    """,
    "entrypoints.openai.serving_completions": (
        "OpenAIServingCompletion._build_sampling_params(request)"
    ),
    "parser.response_template": "ResponseTemplateToolDetector",
    "environ": "ToolStrictLevel.PARAMETER envs.SGLANG_RUST_SERVER",
    "function_call.function_call_parser": """
        FunctionCallParser.get_structure_constraint(tool_choice,parallel_tool_calls,thinking_mode,allow_auto_structural_tag)
        FunctionCallParser.tool_strict_level FunctionCallParser.tools
        FunctionCallParser.owns_tool_format FunctionCallParser._required_tool_parser
    """,
    "layers.dp_attention": "get_dp_tp_group",
    "managers.req": """
        FINISH_MATCHED_TOKEN(matched) FINISH_MATCHED_TOKEN.to_json()
        Req.set_finish_with_abort(error_msg) Req.request_finish(reason)
        Req.finished_reason Req.to_finish Req.finished_output Req.defer_output Req.owner_list
        Req.custom_logit_processor Req._user_cache_salt Req.output_ids_through_stop
        Req.spec_verify_ct Req.reasoning_tokens Req.require_reasoning
    """,
    "managers.req_types": """
        FINISH_ABORT(message,status_code,err_type) FINISH_ABORT.status_code FINISH_ABORT.err_type
    """,
    "managers.schedule_batch": "ScheduleBatch.batch_is_full ScheduleBatch.filter_batch",
    "managers.scheduler": """
        Scheduler.run_batch(batch,...)
        Scheduler.process_batch_result(batch,result)
        Scheduler.get_next_batch_to_run(running_batch,last_batch)
        Scheduler._add_request_to_queue(req,is_retracted)
        Scheduler.defer_response(req,completion)
    """,
    "managers.scheduler_components.output_streamer": "SchedulerOutputStreamer.defer_outputs",
    "managers.scheduler_components.request_list": "KeyedReqList(kind) ListKind.WAITING move",
    "managers.scheduler_components.request_retirer": """
        RequestRetirer.retract(req,evict_for_req_count,offload_kv)
    """,
    "managers.tokenizer_manager": "TokenizerManager.config_value(name)",
    "parser.reasoning_parser": """
        ReasoningParser(model_type,stream_reasoning,force_reasoning,request,tokenizer)
        BaseReasoningFormatDetector.get_think_end_token_ids(tokenizer)
    """,
    "plugins.hook_registry": "HookRegistry.register(target,hook,hook_type) HookType.AROUND",
    "runtime_context": "get_disagg get_exec get_parallel get_serving",
    "sampling.grammar_mask": """
        _generate_token_bitmask(grammars,retrieve_next_token_cpu,retrieve_next_sibling_cpu,draft_tokens_cpu,vocab_size)
    """,
    "sampling.sampling_params": """
        SamplingParams.logit_bias SamplingParams.min_new_tokens SamplingParams.sampling_seed
    """,
    "speculative.spec_info": """
        SpeculativeAlgorithm.create_worker(server_args)
        SpeculativeAlgorithm.is_ngram
    """,
}
FOR_THE_FLAG = {"arg_groups.overrides": "declare_resolution(server_args,source)"}
FOR_SHADOW = {"sampling.sampling_params": "get_request_reasoning_in_grammar(custom_params)"}
FOR_DRAFTS = {
    "speculative.ngram_info": "NgramVerifyInput.custom_mask",
    "speculative.ngram_worker": """
        NGRAMWorker._prepare_draft_tokens(batch)
        NGRAMWorker._prepare_for_speculative_decoding(batch)
        NGRAMWorker.prev_token_ids NGRAMWorker.prev_accept_lens USE_FULL_MASK _is_cpu
        NgramCorpus(max_trie_depth,min_bfs_breadth,max_bfs_breadth,draft_token_num)
        NgramCorpus.batch_get(req_ids,batch_tokens,total_lens)
    """,
}
FOR_THE_FALLBACK = {
    "constrained.xgrammar_backend": """
        XGrammarGrammarBackend(tokenizer,vocab_size,model_eos_token_ids,any_whitespace,max_whitespace_cnt)
    """
}


def check(hooks: Mapping[str, str]) -> None:
    import sglang

    named = {f"sglang.srt.{module}": names for module, names in hooks.items()}
    require("SGLang", sglang.__version__, TESTED, named)
